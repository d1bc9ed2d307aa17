"""Training and decoding for models that write text."""
