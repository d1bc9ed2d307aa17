"""An image-text model of transformers, described without its weights."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from tunebook.console import format_table
from tunebook.conversations.reading import Conversation
from tunebook.core.errors import BadRow, InputError, log
from tunebook.core.files import read_json
from tunebook.settings.common import ModelSettings
from tunebook.sources.models import Source, read_config
from tunebook.vlm.building.parts import Parts
from tunebook.vlm.generation.serving import without_defaults
from tunebook.vlm.stock.anatomy import Anatomy, cannot_place, find_anatomy
from tunebook.vlm.stock.images import PAGE_SIZE, dummy_image, prepare_images, stock_positions
from tunebook.vlm.stock.template import ANSWER, QUESTION, Template, says
from tunebook.weights.load import build_empty


class StockModel:
    """It refuses a model whose parts it cannot find, or whose own processor gives other inputs than it would."""

    def __init__(self, source: Source, config: ModelSettings) -> None:
        self._config = _model_config(source)
        self.skeleton = build_empty(AutoModelForImageTextToText.from_config, self.model_config)  # on the meta device
        self.anatomy, name = find_anatomy(self.skeleton), type(self.skeleton).__name__
        self.processor = _processor(source.processor_folder(config), name)
        self.dummy = prepare_images(self.processor, [dummy_image()])
        self.embedded_tokens = self.skeleton.get_input_embeddings().num_embeddings
        ends = _end_tokens(source.folder, self._config)
        try:
            self.template = Template(self.processor, ends, self.dummy.texts[0], self.embedded_tokens)
            self._require_own_inputs()
        except BadRow as error:
            raise cannot_place(name, str(error)) from None

    @property
    def model_config(self) -> PreTrainedConfig:
        """A copy, since loading writes into it."""
        return deepcopy(self._config)

    def _require_own_inputs(self) -> None:
        content = [{"type": "image", "image": dummy_image()}, {"type": "text", "text": QUESTION}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        own = self.processor.apply_chat_template([{"role": "user", "content": content}], **options)
        ids, image_token, tokenizer = own["input_ids"][0], self._config.image_token_id, self.processor.tokenizer
        answered = Conversation([says("user", QUESTION, images=1), says("assistant", ANSWER)], [])
        for self.template.start in ("", tokenizer.bos_token or ""):
            tokens = self.template.tokenise(answered, self.dummy.texts)
            if tokens.ids[: tokens.prompt_length] == ids.tolist():
                break
        else:
            raise BadRow("its processor writes other tokens than its chat template")
        if not (ids == image_token).any() or max({*tokens.ids} - {image_token}) >= self.embedded_tokens:
            raise BadRow("the processor does not belong to it; see --processor-path")
        taken = inspect.signature(self.skeleton.base_model.get_image_features).parameters
        if others := sorted(self.dummy.media.keys() - taken.keys()):
            raise BadRow(f"its processor gives {', '.join(others)}, which is not for its vision encoder")
        if "token_type_ids" in own and not own["token_type_ids"][0].equal((ids == image_token).long()):
            raise BadRow("its token types mark more than its images")

    def log_parts(self) -> None:
        stops = ", ".join(self.template.encoder.decode([token]) for token in sorted(self.template.stop_tokens))
        rows = [*self.anatomy.describe(self.skeleton), ("stop tokens", stops, "")]
        log.info("%s\n", format_table((type(self.skeleton).__name__, "name", "blocks"), rows))

    def parts(self, freeze: Callable[[nn.Module, Any], None]) -> Parts:
        targets = self.anatomy.lora_targets(self.skeleton)
        return Parts(
            units=partial(_units, self.anatomy),
            freeze=freeze,
            lora_modules=f"{targets['attention']}|{targets['mlp']}",
            lora_parameters=self.anatomy.expert_weights(self.skeleton),
            lora_targets=targets,
            example_picture=partial(_example, self.dummy.media),
            positions=stock_positions,
            largest_pictures=partial(_page, self.processor),
        )


def _units(anatomy: Anatomy, model: PreTrainedModel) -> list[nn.Module]:
    """The vision encoder stays in the root unit, so that ranks may call it for different numbers of samples."""
    blocks = model.get_submodule(anatomy.decoder_blocks).children()
    return [model.get_input_embeddings(), *blocks, model.get_output_embeddings()]


def _example(media: dict[str, torch.Tensor], _model_config: Any) -> dict[str, torch.Tensor]:
    return {name: torch.randn_like(value) if value.is_floating_point() else value for name, value in media.items()}


def _page(processor: Any, model_config: Any, _config: Any) -> Sequence[tuple[dict[str, torch.Tensor], int]]:
    [text], media = prepare_images(processor, [dummy_image(PAGE_SIZE)])
    tokens = processor.tokenizer.encode(text).count(model_config.image_token_id)
    return [({name: value.to("meta") if value.is_floating_point() else value for name, value in media.items()}, tokens)]


def _model_config(source: Source) -> PreTrainedConfig:
    path = source.folder / "config.json"
    model_type = str(read_json(path).get("model_type")) if path.is_file() else ""
    if model_type and model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise InputError(f"{source.name} is of type {model_type}, which is no image-text model of this transformers")
    read_config(source.folder, model_type)  # It refuses a folder without one, and a quantised model.
    return AutoConfig.from_pretrained(source.folder, trust_remote_code=False)


def _processor(folder: Path, model: str) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} has no usable processor ({str(error).splitlines()[0]})") from None
    templates = getattr(processor, "chat_template", None)
    if not (template := templates.get("default") if isinstance(templates, dict) else templates):
        raise cannot_place(model, "its processor has no chat template; see --processor-path")
    if not (getattr(processor, "image_token", None) and hasattr(processor, "replace_image_token")):
        raise cannot_place(model, "its processor has no placeholder for an image")
    processor.chat_template = without_defaults(template)
    return processor


def _end_tokens(folder: Path, model_config: PreTrainedConfig) -> set[int]:
    path = folder / "generation_config.json"
    own = read_json(path).get("eos_token_id") if path.is_file() else None
    given = getattr(model_config.get_text_config(), "eos_token_id", None) if own is None else own
    return {*given} if isinstance(given, list) else set() if given is None else {given}
