"""Fine-tuning of any image-text model of transformers."""
