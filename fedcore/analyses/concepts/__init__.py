"""Concept discovery and TCAV, after FedCAPE (Karamalla, University of Tartu, 2025)."""
