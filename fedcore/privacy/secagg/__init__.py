"""The secure sum of Bonawitz et al. 2017: the hub learns the sum of enough sites' replies, and none of them alone."""
