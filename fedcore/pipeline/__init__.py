"""A whole run: its analyses in order, their results, and its privacy budget."""
