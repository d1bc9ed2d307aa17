"""Devices, dtypes and ranks."""
