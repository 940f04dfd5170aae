"""A site's files as a dataset, and splits for simulation."""
