"""Classifiers and foundation models, by name. Modules that need torch are imported on first use."""
