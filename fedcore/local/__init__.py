"""What runs on the user's machine: simulations, a hub's programs, and a run's uploads and results."""
