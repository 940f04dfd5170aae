"""Provenance: attributes predictions, concepts and mistakes to the sites whose updates taught them."""
