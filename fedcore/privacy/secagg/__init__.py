"""Secure aggregation (Bonawitz et al. 2017): the hub learns the sum of enough sites' replies, and no single one."""
