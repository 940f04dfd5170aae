"""Readers of the folders, tables, arrays and image files in which sites keep their data."""
