"""Scores, their intervals, and comparing two evaluations. Nothing here imports torch."""
