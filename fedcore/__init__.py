"""Federated training and explanation. The public surface is fedcore.api, the commands and their files."""
