"""The model: its parts, its patches, loading it, and the tiny one."""
