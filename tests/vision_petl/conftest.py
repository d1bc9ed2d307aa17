import pytest
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

from tests.helpers import Recipe, noise
from tunebook.model.tiny import draw_tiny_weights
from tunebook.recipes.vision_petl.model.tiny import write_tiny


@pytest.fixture(scope="session")
def petl():
    return Recipe("vision_petl")


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    write_tiny(folder / "vit")
    for name, swiglu in (("dinov2", False), ("dinov2-swiglu", True)):
        sizes = {
            "hidden_size": 32,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "image_size": 56,
            "patch_size": 14,
        }
        model = Dinov2Model(Dinov2Config(**sizes, layerscale_value=0.5, use_swiglu_ffn=swiglu))
        draw_tiny_weights(model)
        model.save_pretrained(folder / name)
        BitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}).save_pretrained(
            folder / name
        )
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes: nine pictures to train on, and three held out."""
    folder = tmp_path_factory.mktemp("photos")
    for number in range(12):
        split = "train" if number < 9 else "test"
        noise(folder / split / ("cat", "dog", "émeu bird")[number % 3] / f"{number}.png", 40, 36, number)
    return folder


@pytest.fixture(scope="session")
def job(bases, photos):
    """Nine samples in fours: the last step of an epoch leaves one rank of two with nothing."""
    return ["--load", bases / "vit", "--data-path", photos, "--epochs", 2, "--global-batch-size", 4, "--lr", 3e-3]
