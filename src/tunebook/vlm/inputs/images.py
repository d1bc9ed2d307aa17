"""Puts a vision encoder's output in the place of the image tokens, whether it is computed now or was cached.

transformers does the same, but waits for the device to count those tokens, and cannot mix the two sources.
"""

import inspect
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from tunebook.core.errors import InputError
from tunebook.hardware.memory import to_device
from tunebook.model.parallel import compute_device
from tunebook.model.runtime import runtime_of
from tunebook.vlm.inputs.samples import FEATURES, TextSample, can_join, join_media, vision_branches

# Takes the model below the head, and joined media. Returns a row for each image token.
VisionEncoder = Callable[[Any, dict[str, torch.Tensor]], torch.Tensor]
# Takes the model's config and one sample's media. Returns each image's media, with the number of its tokens.
SplitImages = Callable[[Any, dict[str, torch.Tensor]], Sequence[tuple[dict[str, torch.Tensor], int]]] | None
# FSDP2 gathers weights only for a method of the model that it knows by name, so `enable_images` adds one.
ENCODING_METHOD = "encode_images"


def stock_vision_encoder(base: Any, media: dict[str, torch.Tensor]) -> torch.Tensor:
    """Features that the model adds to its first layers' outputs stand beside the others: [image tokens, n x H]."""
    device = next(value.device for value in media.values() if value.is_floating_point())
    output = base.get_image_features(
        **{name: to_device(each, device) for name, each in media.items()}, return_dict=True
    )
    kinds = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.cat([torch.cat([*by_image]) for by_image in kinds], dim=1)


class _Piece(NamedTuple):
    media: dict[str, torch.Tensor]
    tokens: int
    wanted: slice = slice(None)


class Images:
    """The media of some samples. No dataclass or dict, since FSDP would move the integers in those to the device."""

    def __init__(self, samples: Sequence[TextSample], device: torch.device, dtype: torch.dtype) -> None:
        self._samples = [sample for sample in samples if sample.media]
        self._device, self._dtype = device, dtype
        self._pieces: list[_Piece] | None = None

    def _whole_samples(self, model_config: Any) -> list[_Piece]:
        return [_Piece(s.media, int((s.input_ids == model_config.image_token_id).sum())) for s in self._samples]

    def narrow(self, wanted: range, model_config: Any, split: SplitImages) -> bool:
        """Keeps the images that hold these of all image tokens, and returns whether any is left.

        Both ranks compute an image that lies across their boundary, so no features travel.
        """
        whole: list[tuple[dict[str, torch.Tensor], int]] = []
        split_up: dict[int, Sequence[Any]] = {}  # Samples that share their media share its images too.
        for media, tokens, _ in self._whole_samples(model_config):
            own = split(model_config, media) if split and FEATURES not in media else [(media, tokens)]
            whole += split_up.setdefault(id(media), own)
        starts = accumulate((tokens for _, tokens in whole), initial=0)
        self._pieces = [
            _Piece(media, tokens, slice(max(0, wanted.start - start), wanted.stop - start))
            for (media, tokens), start in zip(whole, starts, strict=False)
            if max(start, wanted.start) < min(start + tokens, wanted.stop)
        ]
        # A sharded vision encoder needs the same calls from every rank, also from one that has no use for their result.
        for media, tokens in sorted(whole, key=lambda image: image[1]):
            if vision_branches(media).difference(*(vision_branches(piece.media) for piece in self._pieces)):
                self._pieces.append(_Piece(media, tokens, slice(0)))
        return bool(self._pieces)

    def features(self, base: Any, encoder: VisionEncoder) -> list[torch.Tensor]:
        """[image tokens, H] for each sample that has media, or each kept image."""
        pieces = self._pieces or self._whole_samples(base.config)
        distinct = {id(piece.media): piece for piece in pieces if FEATURES not in piece.media}
        together = [*distinct.values()]
        is_singly = runtime_of(base).encodes_samples_singly or not can_join([piece.media for piece in together])
        turns = [[piece] for piece in together] if is_singly else [together]
        computed = dict(zip(distinct, chain(*(self._compute(base, encoder, turn) for turn in turns)), strict=True))
        for sample in self._samples:
            if sample.keep_features and id(sample.media) in computed:
                sample.keep_features(computed[id(sample.media)])
        return [
            to_device(media[FEATURES][wanted], self._device) if FEATURES in media else computed[id(media)][wanted]
            for media, _, wanted in pieces
        ]

    def _compute(self, base: Any, encoder: VisionEncoder, pieces: list[_Piece]) -> Sequence[torch.Tensor]:
        if not pieces:
            return []
        features = encoder(base, join_media([self._on_device(piece.media) for piece in pieces]))
        counts = [piece.tokens for piece in pieces]
        if sum(counts) != len(features):
            raise InputError(
                f"the processor does not fit the model: it wrote {sum(counts)} image tokens for {len(features)}"
            )
        return features.split(counts)

    def _on_device(self, media: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Integers stay on the host, where the vision encoder can read its shapes without waiting."""
        return {
            name: to_device(value, self._device).to(self._dtype) if value.is_floating_point() else value
            for name, value in media.items()
        }


def token_inputs(
    model: PreTrainedModel, samples: Sequence[TextSample], input_ids: torch.Tensor, dtype: torch.dtype
) -> dict[str, Any]:
    """Arguments for a model on which `enable_images` was called. `input_ids` [B, T] holds the samples in order."""
    device = compute_device(model)
    inputs: dict[str, Any] = {"input_ids": to_device(input_ids, device)}
    if any(sample.media for sample in samples):
        places = (input_ids.flatten() == model.config.image_token_id).nonzero().flatten()
        inputs |= {"images": Images(samples, device, dtype), "image_places": to_device(places, device)}
    return inputs


def own_token_inputs(
    model: PreTrainedModel,
    samples: Sequence[TextSample],
    input_ids: torch.Tensor,
    dtype: torch.dtype,
    own: range,
    split: SplitImages,
) -> dict[str, Any]:
    """`token_inputs` for a run of the tokens of one row [T]."""
    device, images = compute_device(model), Images(samples, compute_device(model), dtype)
    inputs: dict[str, Any] = {"input_ids": to_device(input_ids[None, own.start : own.stop], device)}
    if any(sample.media for sample in samples):
        is_image = input_ids == model.config.image_token_id
        before, places = int(is_image[: own.start].sum()), is_image[own.start : own.stop].nonzero().flatten()
        if images.narrow(range(before, before + len(places)), model.config, split):
            inputs |= {"images": images, "image_places": to_device(places, device)}
    return inputs


def enable_images(model: PreTrainedModel, encoder: VisionEncoder = stock_vision_encoder) -> None:
    """Call this after sharding."""

    width, image_token = model.config.get_text_config().hidden_size, getattr(model.config, "image_token_id", None)
    # Such a model lets an image's tokens attend to each other, once it is told which they are.
    takes_marks = "token_type_ids" in inspect.signature(type(model.base_model).forward).parameters
    # Only the model's own code can place features in its layers.
    places_itself = bool(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", None))

    def embed(base: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if "images" not in kwargs:
            return args, kwargs
        ids, places = kwargs["input_ids"], kwargs.pop("image_places")
        kwargs |= {"token_type_ids": (ids == image_token).long()} if takes_marks else {}
        # The image token need not have an embedding.
        words = None if places_itself else base.get_input_embeddings()(ids.masked_fill(ids == image_token, 0))
        features = torch.cat(kwargs.pop("images").features(base, encoder))
        if words is None:
            first, *by_layer = features.split(width, dim=1)
            output = ModelOutput(pooler_output=[first], deepstack_features=[[each] for each in by_layer])
            return args, kwargs | {"mm_encoder_outputs": {"image": output}}
        rows = words.flatten(0, 1).index_copy(0, places, features.to(words.dtype))
        return args, kwargs | {"input_ids": None, "inputs_embeds": rows.view_as(words)}

    def encode(model: nn.Module, images: Images) -> list[torch.Tensor]:
        return images.features(model.base_model, encoder)

    model.base_model.register_forward_pre_hook(embed, with_kwargs=True)
    setattr(model, ENCODING_METHOD, MethodType(encode, model))
    register_fsdp_forward_method(model, ENCODING_METHOD)


def encode_images(model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype) -> list[torch.Tensor]:
    """[image tokens, H] for each sample that has media, without running the decoder. Every rank must call this."""
    return getattr(model, ENCODING_METHOD)(Images(samples, compute_device(model), dtype))
