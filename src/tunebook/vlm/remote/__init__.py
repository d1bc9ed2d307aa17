"""Answers from a server, for --server."""
