"""The round: tasks, quorum, sums and replay. No torch."""
