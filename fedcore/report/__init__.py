"""The run folder and its HTML page."""
