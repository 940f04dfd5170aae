"""Experiments as Kubernetes resources: their definition, and the operator that runs them on a hub."""
