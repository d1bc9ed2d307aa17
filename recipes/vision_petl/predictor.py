"""What `tunebook.load` returns."""

from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from tunebook.data import find_media, images_given
from tunebook.sources import resolve_source
from tunebook.training import evaluating

from .config import Config
from .data import Preprocessor
from .evaluate import answer
from .model.loading import Logits, as_trained, load_model, tuned_setup
from .model.tiny import write_tiny
from .scores.multi_label import choose_thresholds
from .scores.rejection import with_threshold


class Predictor:
    def __init__(self, config: Config) -> None:
        source = resolve_source(config, write_tiny)
        classes, choice = tuned_setup(source)
        self._config = with_threshold(as_trained(config, source), source)
        self._preprocess = Preprocessor(self._config, source)
        self._thresholds = choose_thresholds(config, classes)
        self._loaded = load_model(self._config, source, classes, choice)

    def predict(self, images: Any) -> Any:
        """Classifies an image, given as a path, bytes, an open file, an array or a PIL image.

        Any iterable of them gives a list. So does a folder, and each result then names its `file`.

        A result has the `prediction`, its `confidence`, and the `top` classes with their probabilities. A
        multi-label model's `prediction` is a list, and it gives the `probabilities` of all classes.
        With `reject=True`, the `prediction` may be "none of these".
        """
        given, is_one = images_given(images)
        loaded, results = self._loaded, []
        with evaluating(loaded.model, loaded.dtype) as device:
            while batch := [(self._pixels(image), file) for image, file in islice(given, self._config.eval_batch_size)]:
                logits = Logits(loaded.model)(torch.stack([pixels for pixels, _ in batch]).to(device))
                for own, (_, file) in zip(logits.cpu(), batch, strict=True):
                    result = answer(own, loaded.classes, self._config, self._thresholds)
                    results.append(result | {"file": file} if file else result)
        return results[0] if is_one else results

    def _pixels(self, image: Any) -> torch.Tensor:
        media = image if isinstance(image, Image.Image) else find_media(image, Path())  # It may need its white level.
        return self._preprocess(self._preprocess.open(media))
