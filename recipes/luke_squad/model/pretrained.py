"""What `--load` may name, brought into one form: LUKE or mLUKE, its archive, RoBERTa, and plain encoders."""

import json
import pickle
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, LukeConfig, PreTrainedConfig

from tunebook import InputError, digest, log, read_json, write_json
from tunebook.data import read_text
from tunebook.model import set_attention
from tunebook.sources import Source, find_source, read_config
from tunebook.weights import TensorFiles

from ..config import Config
from ..inputs.entities import (
    SPECIAL_ENTITIES,
    Candidates,
    Linker,
    Vocabulary,
    new_vocabulary,
    parse_vocabulary,
    read_candidates,
)
from ..inputs.windows import Fit
from . import archive
from .candidates import CANDIDATES_FILE, trained_candidates
from .plain import ENCODERS, ROBERTA, Family
from .tokenizing import ENTITY_FILE, load_tokenizer, save_with_entities, text_tokenizer, tokenizer_state

DEFAULT_MENTION_LENGTH = 30
NEW_TABLE_WIDTH = 256
# LUKE's tokenizer adds these to its words whatever the size of the embedding. Question answering never uses them.
UNUSED_TOKENS = ("<ent>", "<ent2>", *SPECIAL_ENTITIES)
TOKEN_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
ARCHITECTURE_KEYS = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "initializer_range", "layer_norm_eps"),
    *("max_position_embeddings", "type_vocab_size", "entity_vocab_size", "entity_emb_size"),
)


@dataclass(frozen=True)
class Pretrained:
    config: PreTrainedConfig
    tokenizer: Any
    entity_vocabulary: Vocabulary
    max_mention_length: int
    warm_start: bool  # RoBERTa's weights, with nothing for entities
    candidates: Candidates | None = None

    @property
    def has_entities(self) -> bool:
        return not self.entity_vocabulary.keys() <= set(SPECIAL_ENTITIES)

    @property
    def is_luke(self) -> bool:
        return self.config.model_type == "luke"

    @property
    def family(self) -> Family:
        return ROBERTA if self.is_luke else ENCODERS[self.config.model_type]

    @property
    def special_tokens(self) -> int:
        """In a window: the first token, the separators and the last."""
        return 2 + self.family.separators

    @property
    def longest_window(self) -> int:
        return int(self.config.max_position_embeddings - self.family.unused_positions)

    @cached_property
    def plain_tokenizer(self) -> Tokenizer:
        return text_tokenizer(self.tokenizer, with_added_words=not self.is_luke)

    @cached_property
    def tokenizer_digest(self) -> str:
        return digest(tokenizer_state(self.tokenizer))

    def fit(self, config: Config) -> Fit:
        return Fit(config, self.plain_tokenizer, self.special_tokens, digest(self.tokenizer_digest, self.is_luke))

    def linker(self, config: Config) -> Linker | None:
        uses_entities = config.entities and self.has_entities
        return Linker(self.entity_vocabulary, self.candidates, config.language) if uses_entities else None

    def save_pretrained(self, folder: Path) -> None:
        """The tokenizer's files, and any candidates."""
        if self.candidates is not None:
            write_json(folder / CANDIDATES_FILE, self.candidates)
        if self.is_luke:
            save_with_entities(self.tokenizer, self.entity_vocabulary, self.max_mention_length, folder)
        else:
            self.tokenizer.save_pretrained(folder)


def describe_pretrained(config: Config, source: Source) -> Pretrained:
    """Everything but the weights."""
    if archive.is_archive(source.folder):
        pretrained = _from_archive(config, source)
    elif (model_type := read_config(source.folder, *config.MODEL_TYPES)["model_type"]) == "luke":
        pretrained = _from_luke(config, source)
    elif model_type == "roberta" and not config.plain:
        pretrained = _from_roberta(config, source)
    else:
        pretrained = _from_encoder(config, source)

    if config.plain and pretrained.is_luke:
        raise InputError(f"--plain is for RoBERTa, and {source.name} is LUKE. --no-entities runs it without entities")
    if config.entity_vocab and not pretrained.warm_start:
        reason = "has its own entity table" if pretrained.is_luke else "runs as a plain encoder"
        raise InputError(f"--entity-vocab is for a RoBERTa warm start; {source.name} {reason}")
    if config.mention_candidates and not pretrained.has_entities:
        raise InputError(f"--mention-candidates needs an entity vocabulary, and {source.name} has none")
    if config.entities and pretrained.is_luke and not (pretrained.has_entities or pretrained.warm_start):
        log.warning("%s has no entity vocabulary, so it runs without entities", source.name)
    if (
        pretrained.is_luke
        and max(pretrained.entity_vocabulary.values(), default=0) >= pretrained.config.entity_vocab_size
    ):
        raise InputError(f"{source.name}: its entity vocabulary is larger than its entity table")
    words = {token: number for token, number in pretrained.tokenizer.get_vocab().items() if token not in UNUSED_TOKENS}
    source.check_vocabulary(words, pretrained.config.vocab_size)
    if config.seq_length > (longest := pretrained.longest_window):
        raise InputError(f"--seq-length {config.seq_length} is more than the {longest} positions of {source.name}")
    if config.mention_candidates:
        return replace(pretrained, candidates=read_candidates(config.mention_candidates, config.encoding))
    return replace(pretrained, candidates=trained_candidates(source)) if config.entities else pretrained


def _load_tokenizer(folder: Path) -> Any:
    return load_tokenizer(folder, TOKEN_IDS["pad_token_id"])


def _from_encoder(config: Config, source: Source) -> Pretrained:
    model_config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    set_attention(model_config, "sdpa")  # The file could name a kernel on the hub, which is code.
    tokenizer = load_tokenizer(source.processor_folder(config), model_config.pad_token_id)
    return Pretrained(model_config, tokenizer, new_vocabulary({}), DEFAULT_MENTION_LENGTH, warm_start=False)


def _from_luke(config: Config, source: Source) -> Pretrained:
    tokenizer = _load_tokenizer(source.processor_folder(config))
    path = source.folder / ENTITY_FILE
    vocabulary = (
        parse_vocabulary(read_text(path), str(path)) if path.is_file() else getattr(tokenizer, "entity_vocab", {})
    )
    mention_length = tokenizer.init_kwargs.get("max_mention_length", DEFAULT_MENTION_LENGTH)
    model_config = LukeConfig.from_dict(read_json(source.folder / "config.json"))
    set_attention(model_config, "eager")
    return Pretrained(model_config, tokenizer, vocabulary or new_vocabulary({}), mention_length, warm_start=False)


def _from_archive(config: Config, source: Source) -> Pretrained:
    with archive.open_members(source.folder, [archive.METADATA, *archive.VOCABULARIES]) as files:
        texts = {name: read_text(source.folder / name, file) for name, file in files.items()}
    vocabulary_name = next((name for name in archive.VOCABULARIES if name in texts), None)
    if archive.METADATA not in texts or not vocabulary_name:
        raise InputError(f"{source.folder} needs {archive.METADATA} and {' or '.join(archive.VOCABULARIES)}")
    try:
        metadata = json.loads(texts[archive.METADATA])
        settings, base_name = metadata["model_config"], metadata["model_config"]["bert_model_name"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{source.folder}: {archive.METADATA} lacks model_config.bert_model_name ({error!r})"
        ) from None

    folder = source.processor_folder(config)
    if folder == source.folder:
        # The hub has since moved RoBERTa under its publisher's name.
        moved = re.fullmatch("(xlm-)?roberta-(base|large)", base_name)
        folder = find_source(f"FacebookAI/{base_name}" if moved else base_name, weights=False).folder
    architecture = {key: settings[key] for key in ARCHITECTURE_KEYS if settings.get(key) is not None}
    architecture.setdefault("entity_emb_size", architecture.get("hidden_size"))
    return Pretrained(
        LukeConfig(**architecture, **TOKEN_IDS),
        _load_tokenizer(folder),
        parse_vocabulary(texts[vocabulary_name], vocabulary_name),
        metadata.get("max_mention_length", DEFAULT_MENTION_LENGTH),
        warm_start=False,
    )


def _from_roberta(config: Config, source: Source) -> Pretrained:
    path = config.entity_vocab or (source.trained_with("entity_vocab") if source.overlays else None)
    encoding = config.encoding if config.entity_vocab else source.trained_with("encoding")
    titles = parse_vocabulary(read_text(Path(path), encoding=encoding), str(path)) if path else {}
    vocabulary = new_vocabulary(titles)
    if path and len(vocabulary) == len(SPECIAL_ENTITIES):
        raise InputError(f"--entity-vocab: {path} lists no entities")
    outcome = (
        f"a new one for the entities in {path} trains" if path else "going on without entities (see --entity-vocab)"
    )
    log.info("%s is RoBERTa and has no pretrained entity table: %s", source.name, outcome)
    settings = read_json(source.folder / "config.json")
    model_config = LukeConfig(
        **{key: settings[key] for key in ARCHITECTURE_KEYS if key in settings},
        **TOKEN_IDS,
        entity_vocab_size=len(vocabulary),
        entity_emb_size=NEW_TABLE_WIDTH,
        use_entity_aware_attention=bool(path),
    )
    tokenizer = _load_tokenizer(source.processor_folder(config))
    return Pretrained(model_config, tokenizer, vocabulary, DEFAULT_MENTION_LENGTH, warm_start=True)


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """Under the names of `LukeForQuestionAnswering`."""
    if path.is_dir() and (any(path.glob("*.safetensors")) or not (path / archive.WEIGHTS).is_file()):
        tensors = TensorFiles.of_model(path)
        weights = {name: tensors.read(name) for name in tensors.tensors}
    else:
        with archive.open_members(path, [archive.WEIGHTS]) as files:
            if archive.WEIGHTS not in files:
                raise InputError(f"{path} has no {archive.WEIGHTS}")
            weights = _unpickle_tensors(files[archive.WEIGHTS], path)
    bare = {name.removeprefix("luke.").removeprefix("roberta."): value for name, value in weights.items()}
    return {name if name.startswith("qa_outputs.") else f"luke.{name}": value for name, value in bare.items()}


def _unpickle_tensors(file: IO[bytes], path: Path) -> dict[str, torch.Tensor]:
    try:
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise InputError(f"{path}: {archive.WEIGHTS} is damaged, or holds more than weights; it was not run") from None
