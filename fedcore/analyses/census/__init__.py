"""The first round of every run: which classes exist, and how many images each site has."""
