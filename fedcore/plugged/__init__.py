"""Analyses that users' packages add."""
