"""GRPO: the model draws several outputs for a prompt, and learns from those that a reward prefers."""
