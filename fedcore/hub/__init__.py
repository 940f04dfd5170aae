"""The code that runs only at a hub: its coordinators and doorkeepers, and the client that steers them."""
