"""Self-contained recipes, one folder each."""
