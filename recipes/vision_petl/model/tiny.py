"""`--load tiny`: a small random ViT."""

from pathlib import Path

from transformers import ViTConfig, ViTImageProcessor, ViTModel

from tunebook.model import draw_tiny_weights, save_tiny


def write_tiny(folder: Path) -> None:
    config = ViTConfig(
        hidden_size=32, num_hidden_layers=3, num_attention_heads=4, intermediate_size=64, image_size=32, patch_size=8
    )
    model = ViTModel(config, add_pooling_layer=False)
    draw_tiny_weights(model)
    save_tiny(model, folder)
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
