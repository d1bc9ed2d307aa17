"""Scores of a page against its reference. `pages` gathers them."""
