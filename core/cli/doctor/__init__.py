"""`tunebook doctor`."""
