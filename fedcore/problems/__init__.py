"""Kinds of prediction problem. Each says how a model's outputs become a loss, a prediction and metrics."""
