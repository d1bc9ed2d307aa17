"""Parameter-efficient tuning of vision transformers."""
