"""Spreading the weights, the experts and the tokens over the ranks."""
