"""Differential privacy's mechanism and accountant, and secure aggregation."""
