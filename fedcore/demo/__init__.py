"""The built-in demo: synthetic scenes at three sites, one of which plants a shortcut."""
