"""Decoding, and the jobs that are made of it."""
