"""Drift and out-of-distribution inputs: whether new data still resembles the data that a model was made from."""
