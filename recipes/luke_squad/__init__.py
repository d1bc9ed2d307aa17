"""Extractive question answering with LUKE and linked entities."""
