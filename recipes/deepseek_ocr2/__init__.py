"""Fine-tuning of DeepSeek-OCR-2."""
