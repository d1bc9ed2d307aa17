"""--train-url: a run's checkpoints and a verb's outputs on object storage."""
