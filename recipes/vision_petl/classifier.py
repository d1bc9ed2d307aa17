"""A tuned classifier for use from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from tunebook.sources import find_source
from tunebook.training import evaluating

from .config import Config
from .data import Preprocessor
from .evaluate import top_classes
from .model.loading import as_trained, load_model, tuned_setup


class Classifier:
    """Loads a run, its export or a merged export. `model` is transformers' classifier with the tuners attached."""

    def __init__(self, path: str | Path, device: str | None = None) -> None:
        source = find_source(str(path))
        classes, choice = tuned_setup(source)
        view = {name: source.trained_with(name) for name in ("white_level", "image_size", "whole_image")}
        if source.run_folder and source.trained_with("left_to_data") is None:  # an early run
            view["white_level"] = view["white_level"] or 65535
        self._config = config = as_trained(Config(device=device, **view), source)
        self._loaded = load_model(config, source, classes, choice)
        self._preprocess = Preprocessor(config, source)
        self.model, self.classes = self._loaded.model.eval(), self._loaded.classes

    def logits(self, images: Sequence[str | Path | Image.Image]) -> torch.Tensor:
        """[images, classes], in one batch. A lone path or image counts as a list of one."""
        images = [images] if isinstance(images, str | Path | Image.Image) else images
        opened = [self._preprocess.open(item if isinstance(item, Image.Image) else Path(item)) for item in images]
        with evaluating(self.model, self._loaded.dtype) as device:
            return self.model(torch.stack([*map(self._preprocess, opened)]).to(device)).logits.float().cpu()

    def predict(self, images: Sequence[str | Path | Image.Image], top_k: int = 5) -> list[list[dict[str, Any]]]:
        """For each image its likeliest classes, as `{"class": name, "probability": p}`."""
        return [top_classes(logits, self.classes, top_k, self._config.multi_label) for logits in self.logits(images)]
