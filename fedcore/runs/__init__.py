"""The run folder: its formats and their migrations, its report, and predictions from its model."""
