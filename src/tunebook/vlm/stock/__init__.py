"""Any image-text model of transformers as it is: its parts, its processor and its chat template."""
