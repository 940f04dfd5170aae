"""Federated training, its strategies, and evaluation."""
