"""Weights on disk: finding, reading and exporting them."""
