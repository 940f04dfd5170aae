"""Errors, files, values and logs, which every other package may use."""
