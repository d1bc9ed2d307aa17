"""Finds a model's vision encoder, its projector, its decoder and their blocks."""

import re
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tunebook.core.errors import InputError, first_few
from tunebook.model.experts import WEIGHTS, expert_modules
from tunebook.model.parameters import plain_name
from tunebook.model.wrappers import language_backbone

# What transformers calls the parts between the two, whether they are beside the vision encoder or inside it.
PROJECTOR = re.compile(r"connector|projector|merger|downsample|adapter|resampler|newline|separator")
ATTENTION, ROUTER = re.compile(r"attn|attention"), re.compile(r"(^|\.|_)(gate|router)$")


@dataclass(frozen=True)
class Anatomy:
    """Each part by its name in the model."""

    vision_encoder: str
    vision_blocks: str
    projector: tuple[str, ...]
    decoder: str
    decoder_blocks: str
    head: str

    def describe(self, model: nn.Module) -> list[tuple[str, str, str]]:
        """The rows of a table."""
        vision, text = (f"{len([*model.get_submodule(name).children()])} in {name}" for name in self._stacks)
        return [
            ("vision encoder", self.vision_encoder, vision),
            ("projector", ", ".join(self.projector), ""),
            ("decoder", self.decoder, text),
        ]

    @property
    def _stacks(self) -> tuple[str, str]:
        return self.vision_blocks, self.decoder_blocks

    def lora_targets(self, model: nn.Module) -> dict[str, str]:
        """For `Parts`: regular expressions for the linear layers of each part. Routers are in none."""
        linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        in_block = re.compile(rf"{re.escape(self.decoder_blocks)}\.\d+\.")
        endings = {in_block.sub("", name) for name in linear if in_block.match(name) and not ROUTER.search(name)}
        attention = {ending for ending in endings if ATTENTION.search(ending)}
        return {
            "attention": in_block.pattern + _any_of(attention),
            "mlp": in_block.pattern + _any_of(endings - attention),
            "tower": rf"{re.escape(self.vision_blocks)}\..*",
            "projector": rf"{_any_of({*self.projector})}(\..*)?",
        }

    def expert_weights(self, model: nn.Module) -> list[str]:
        """For `Parts`: the name endings of fused experts."""
        experts = {*expert_modules(model)}
        owners = {".".join(name.split(".")[-2:]) for name, module in model.named_modules() if module in experts}
        return [f"{owner}.{weight}" for owner in sorted(owners) for weight in WEIGHTS]


def _any_of(names: set[str]) -> str:
    return f"({'|'.join(map(re.escape, sorted(names)))})"


def find_anatomy(model: PreTrainedModel) -> Anatomy:
    """With or without adapters. A model in which anything is left over is refused."""
    paths = {module: plain_name(f"{name}.").removesuffix(".") for name, module in model.named_modules()}
    base, encoder, decoder = model.base_model, model.get_encoder("image"), language_backbone(model)

    def refusal(reason: str) -> InputError:
        return cannot_place(type(model).__name__, reason)

    def blocks_of(part: nn.Module, what: str) -> str:
        stacks = [each for each in part.modules() if isinstance(each, nn.ModuleList) and len(each)]
        stacks = [each for each in stacks if isinstance(each[0], GradientCheckpointingLayer)]
        if len(stacks) != 1:
            raise refusal(f"its {what} has {len(stacks)} stacks of blocks, and not one")
        return paths[stacks[0]]

    if model.config.is_encoder_decoder or decoder in (model, base) or model.get_output_embeddings() is None:
        raise refusal("it has no decoder that reads images and text as one sequence")
    if encoder in (model, base) or not hasattr(base, "get_image_features"):
        raise refusal("no vision encoder was found in it")
    if getattr(model.config, "image_token_id", None) is None:
        raise refusal("it has no token that stands for an image")
    members = [
        f"{paths[owner]}.{name}".lstrip(".")
        for owner in (base, encoder)
        for name, _ in (*owner.named_children(), *owner.named_parameters(recurse=False))
        if PROJECTOR.search(name)
    ]
    anatomy = Anatomy(
        vision_encoder=paths[encoder],
        vision_blocks=blocks_of(encoder, "vision encoder"),
        projector=tuple(members),
        decoder=paths[decoder],
        decoder_blocks=blocks_of(decoder, "decoder"),
        head=paths[model.get_output_embeddings()],
    )
    known = tuple(f"{name}." for name in (anatomy.vision_encoder, *members, anatomy.decoder, anatomy.head))
    if unknown := [name for name, _ in model.named_parameters() if not f"{name}.".startswith(known)]:
        raise refusal(f"it is not known what {first_few(unknown, 2)} belong to")
    if not members:
        raise refusal("no projector was found in it")
    return anatomy


def cannot_place(model: str, reason: str) -> InputError:
    return InputError(f"this recipe cannot tune {model}: {reason}. docs/new-recipe.md shows how to port a model")
