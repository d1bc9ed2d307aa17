"""Supervised fine-tuning of GLM-4.5V on conversations."""
