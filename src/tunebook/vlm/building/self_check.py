"""Compares the patched model with the stock one before any weights load, on a small shrink of its config.

This catches a model that the patches do not suit, and a library release that changes what they patch.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from tunebook.core.errors import InputError, log
from tunebook.core.seeds import seeded
from tunebook.hardware import ranks
from tunebook.model.attention import set_attention
from tunebook.model.tiny import draw_tiny_weights
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.inputs.images import enable_images, stock_vision_encoder
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.kernels import npu_fusion
from tunebook.vlm.objectives.loss import next_token_loss
from tunebook.weights.load import build_empty, materialise

CPU = torch.device("cpu")
MOST_PARAMETERS = 50_000_000
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3  # relative; rounding in fp32 stays far below both
TEXT_TOKENS, SUPERVISED_TOKENS = (12, 7), 4

# A loss, and its gradients by name.
Result = tuple[float, dict[str, torch.Tensor]]


@dataclass(frozen=True)
class FastPaths:
    packing: bool = True
    chunked_loss: bool = True
    fused: bool = False


# In order of preference, each with what it means for the run.
CANDIDATES = {
    FastPaths(): "",
    FastPaths(chunked_loss=False): "computing whole logits, which takes more memory",
    FastPaths(packing=False): "padding samples instead of packing them",
    FastPaths(packing=False, chunked_loss=False): "padding samples and computing whole logits, which take more memory",
}


@torch.enable_grad()
def choose_fast_paths(
    model_config: PreTrainedConfig,
    parts: Parts,
    attention: str,
    patch: Callable[[PreTrainedModel, FastPaths], None],
    fusing_on: torch.device | None = None,
) -> FastPaths:
    """The fastest paths that give the stock loss and gradients. If none does, that is an error.

    It runs in fp32 on the CPU, so that no device's rounding can refuse a run. Every rank must call this.
    """
    try:
        with seeded("self-check"):
            stock = _small_model(model_config, parts, "sdpa" if attention.startswith("sdpa") else "eager")
            samples = _samples(stock, parts)
        expected = _differentiate(stock, sum(_stock_loss(stock, sample, parts) for sample in samples))
    except Exception as error:  # Model code raises anything.
        raise InputError(
            f"the self-check cannot run a small {model_config.model_type} ({type(error).__name__}: {error}). "
            "Try --attn-impl eager, or give the recipe's `Parts` an `example_picture` and a `shrink` that suit it"
        ) from error

    def run(paths: FastPaths, device: torch.device = CPU) -> Result | str:
        try:
            model = deepcopy(stock).to(device)
            patch(model, paths)
            if paths.fused:
                npu_fusion.attach_operators(model, parts.fusable)
            enable_images(model, parts.tower)
            return _differentiate(model, next_token_loss(model, samples, torch.float32))
        except Exception as error:  # A patch that does not fit is one more kind of mismatch.
            return f"it fails with {type(error).__name__}: {error}"

    differences = []
    for paths, meaning in CANDIDATES.items():
        differences.append(_difference(run(paths), expected))
        if not differences[-1]:
            if meaning:
                log.warning("the fast path does not suit this model (%s), so this run is %s", differences[0], meaning)
            break
    else:
        raise InputError(
            f"the self-check found that this recipe does not compute what transformers' {type(stock).__name__} does, "
            f"even without packing and the chunked loss: {differences[-1]}. See `tower` and `patches` in its `Parts`"
        )
    inputs = "text and an image" if parts.example_picture else "text only"
    log.info("the self-check passed on %s: a small %s gives the stock gradients", inputs, model_config.model_type)

    if fusing_on is None:
        return paths
    fused, unfused = replace(paths, fused=True), run(paths, fusing_on)
    own_difference = _difference(run(fused, fusing_on), expected if isinstance(unfused, str) else unfused)
    if difference := next(filter(None, ranks.gather(own_difference)), None):
        log.warning("the fused operators do not suit this model (%s), so this run does without them", difference)
    return paths if difference else fused


@torch.no_grad()
def _small_model(model_config: PreTrainedConfig, parts: Parts, attention: str) -> PreTrainedModel:
    small = parts.shrink(model_config)
    set_attention(small, attention)
    model = build_empty(parts.build, small)
    if (count := model.num_parameters()) > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    materialise(model, CPU)
    draw_tiny_weights(model)
    for vector in (weight for weight in model.parameters() if weight.ndim < 2):
        vector.normal_(0.5, 0.2)
    model.get_output_embeddings().weight.normal_(std=0.5)  # large logits, so that a cap on them shows
    return model.eval()


@torch.no_grad()
def _samples(stock: PreTrainedModel, parts: Parts) -> list[TextSample]:
    """One of text, and one that has an image if the model takes any."""
    vocabulary = stock.get_input_embeddings().num_embeddings
    texts = [torch.randint(vocabulary // 2, vocabulary, (length,)) for length in TEXT_TOKENS]  # no special tokens
    media = parts.example_picture(stock.config) if parts.example_picture else {}
    if media:
        image = torch.full((len(stock_vision_encoder(stock.base_model, media)),), stock.config.image_token_id)
        texts[1] = torch.cat([texts[1][:2], image, texts[1][2:]])
    positions = parts.positions or (lambda _base, ids, _media: torch.arange(len(ids))[None])
    return [
        TextSample(
            index=index,
            tokens=len(ids),
            count=SUPERVISED_TOKENS,
            input_ids=ids,
            supervised=torch.arange(len(ids)) >= len(ids) - SUPERVISED_TOKENS,
            positions=positions(stock.base_model, ids, media if index else {}),
            prompt_length=len(ids) - SUPERVISED_TOKENS,
            media=media if index else {},
        )
        for index, ids in enumerate(texts)
    ]


def _stock_loss(stock: PreTrainedModel, sample: TextSample, parts: Parts) -> torch.Tensor:
    ids, inputs = sample.input_ids[None], sample.media | ({} if parts.positions else {"position_ids": sample.positions})
    # Processors mark the image tokens for models that treat them specially.
    for name in {"token_type_ids", "mm_token_type_ids"} & {*inspect.signature(stock.forward).parameters}:
        inputs |= {name: (ids == stock.config.image_token_id).long()} if sample.media else {}
    logits = stock(input_ids=ids, use_cache=False, **inputs).logits[0]
    return functional.cross_entropy(logits[:-1][sample.supervised[1:]], ids[0, sample.supervised], reduction="sum")


def _differentiate(model: nn.Module, loss: Any) -> Result:
    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
    return loss.item(), {name: gradient.cpu() for name, gradient in zip(weights, gradients, strict=True)}


def _difference(found: Result | str, expected: Result) -> str | None:
    if isinstance(found, str):
        return found
    (loss, gradients), (expected_loss, expected_gradients) = found, expected
    norms = {name: gradient.norm().item() for name, gradient in expected_gradients.items()}
    floor = 1e-3 * max(norms.values())  # Some gradients are zero but for rounding.
    errors = {
        name: (gradients[name] - expected_gradients[name]).norm().item() / max(norms[name], floor) for name in norms
    }
    worst = max(errors, key=errors.__getitem__)
    gradients_agree = all(error <= GRADIENT_TOLERANCE for error in errors.values())
    if gradients_agree and abs(loss / expected_loss - 1) <= LOSS_TOLERANCE:
        return None
    return f"the loss is {loss:.5g}, not {expected_loss:.5g}; the gradient of {worst} is {errors[worst]:.1%} off"
