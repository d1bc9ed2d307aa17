"""Ascend's fused operators, and how a model comes to use them."""
