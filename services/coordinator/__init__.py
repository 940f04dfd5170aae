"""The program that runs workflows."""
