"""The hub's round engine. It sends tasks to the sites, combines their replies and journals each step."""
