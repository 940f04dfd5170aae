"""Speed and quality against peers, as ratios taken in one run: `make bench [ONLY=name]`."""
