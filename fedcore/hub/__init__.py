"""A standing hub: its coordinators, and the commands that steer it."""
