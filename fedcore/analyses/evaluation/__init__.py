"""Evaluation: a model's metrics on the sites' validation and test data, with confidence intervals."""
