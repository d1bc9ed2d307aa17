"""Inputs and outputs on object storage."""
