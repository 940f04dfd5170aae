"""Finds shortcuts, tests each by an intervention on held-out images, and repairs a model that takes them."""
