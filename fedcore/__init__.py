"""Federated training and explanation. The public surface is the commands and the files that docs/ describes."""
