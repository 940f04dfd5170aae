"""Where the model looks, round by round, and whether that is what it goes by."""
