"""Aggregation strategies, one method in each file."""
