"""The program that keeps the accounts of one node of the broker."""
