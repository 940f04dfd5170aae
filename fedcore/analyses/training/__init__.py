"""Federated training: local training at the sites, and the strategies that aggregate their updates."""
