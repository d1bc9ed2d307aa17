"""Fine-tuning recipes on a thin shared core."""
