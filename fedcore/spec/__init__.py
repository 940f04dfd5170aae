"""The Experiment: its schema, and reading it from YAML."""
