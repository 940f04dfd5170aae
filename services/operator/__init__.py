"""The program that runs Kubernetes Experiments on a hub."""
