"""One step, and the run folder around it."""
