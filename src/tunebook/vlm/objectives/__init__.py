"""Losses, and what they need of a forward pass."""
