"""The program that a site's pool of GPUs runs."""
