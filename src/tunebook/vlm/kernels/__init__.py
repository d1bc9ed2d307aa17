"""Faster ways to compute what the stock model does."""
