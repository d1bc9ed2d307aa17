"""The question-answering model with its weights."""

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import nn
from transformers import LukeForQuestionAnswering, PreTrainedModel

from tunebook import InputError, first_few, initialise_parameters, log, resolve_device, resolve_dtype, seeded
from tunebook.hardware import use_fastest_products
from tunebook.model import enable_recompute, group_of
from tunebook.sources import Source
from tunebook.weights import build_empty, load_overlays

from ..config import Config
from ..freeze import ENTITY_QUERIES, GROUPS
from .packing import SpanLogits
from .plain import PlainSpanLogits, load_encoder
from .pretrained import Pretrained, read_weights


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    dtype: torch.dtype
    changed: set[str]  # the tensors that did not come from the base checkpoint
    has_head: bool  # whether its answer head was loaded, and not drawn at random

    def span_logits(self) -> nn.Module:
        """Takes what `Windows.collate` gives."""
        return SpanLogits(self.model) if self.model.config.model_type == "luke" else PlainSpanLogits(self.model)


def load_model(config: Config, source: Source, pretrained: Pretrained, *, training: bool) -> Loaded:
    """Weights stay in fp32, frozen ones too, so the entity table is exported bit for bit."""
    device = resolve_device(config.device)
    # These checkpoints are stored in fp32, which is no reason to forgo mixed precision.
    stored = pretrained.config.dtype
    dtype = resolve_dtype(config.dtype, device, None if stored == torch.float32 else stored)
    model_config = deepcopy(pretrained.config)
    model_config.num_labels = 2
    if config.dropout is not None:
        model_config.update(dict.fromkeys(pretrained.family.dropouts, config.dropout))
    if pretrained.is_luke:
        model = build_empty(LukeForQuestionAnswering, model_config)
        lacking = _load_base(model, source)
    else:
        model, lacking = load_encoder(source.folder, model_config)
    _draw_new_weights(model, lacking, config.seed)
    overlaid = load_overlays(model, source)
    has_head = "qa_outputs.weight" not in lacking - overlaid
    if not (has_head or training or config.load == "tiny"):  # The tiny model is random by request.
        raise InputError(
            f"{source.name} has no answer head, so its answers would be random. Train it first, with --data-path, "
            "or load a model that was tuned for question answering"
        )
    new_groups = ("head", "entity_table", "entity_layers") if pretrained.warm_start else ("head",)
    missing = [name for name in lacking - overlaid if group_of(name, GROUPS) not in new_groups]
    initialised = initialise_parameters(model, config.init_strategy, missing, seed=config.seed)

    use_fastest_products(model)
    if config.recompute:
        enable_recompute(model)
    return Loaded(model.to(device), dtype, lacking | overlaid | set(initialised), has_head)


def _load_base(model: nn.Module, source: Source) -> set[str]:
    """Returns the names that the checkpoint could not supply."""
    weights, wanted = read_weights(source.folder), model.state_dict()
    # transformers would leave these random, which wrecks the pretrained attention as soon as there is an entity.
    copies = {
        name: word_query
        for name in wanted.keys() - weights.keys()
        for query in ENTITY_QUERIES
        if f".{query}." in name and (word_query := name.replace(query, "query")) in weights
    }
    if copies:
        log.info("the entity-aware queries start as copies of the word queries")
    weights |= {name: weights[word_query].clone() for name, word_query in copies.items()}
    weights = {name: value.float().contiguous() for name, value in weights.items() if name in wanted}
    if misfits := [name for name, value in weights.items() if value.shape != wanted[name].shape]:
        raise InputError(f"{source.name}: the shapes of {first_few(misfits)} differ from what its config asks for")
    return set(model.load_state_dict(weights, strict=False, assign=True).missing_keys)


def _draw_new_weights(model: PreTrainedModel, names: set[str], seed: int) -> None:
    """As the model's class would. Drawing all its weights first would take seconds and twice the memory."""
    for owner_name in {name.rpartition(".")[0] for name in names}:
        owner = model.get_submodule(owner_name)
        drawn = deepcopy(owner).to_empty(device="cpu")
        with seeded(seed, owner_name):
            model._init_weights(drawn)
        for attribute, value in drawn.state_dict(keep_vars=True).items():
            if f"{owner_name}.{attribute}" in names:
                setattr(owner, attribute, value)
