"""The checkpoint's tokenizer: loading it, using it on users' text, and saving it for LUKE."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, LukeTokenizer, XLMRobertaTokenizer

from tunebook import InputError, read_json, write_json

from ..inputs.entities import SPECIAL_ENTITIES, Vocabulary

ENTITY_FILE = "entity_vocab.json"
SETTINGS_FILE = "tokenizer_config.json"
MULTILINGUAL_CLASS = "MLukeTokenizer"
SENTENCEPIECE_FILE = "sentencepiece.bpe.model"


def load_tokenizer(folder: Path, pad_token_id: int | None) -> Any:
    """mLUKE's words are read as XLM-R's, which they are. transformers' own class for it numbers them one too low."""
    has_pieces = (folder / SENTENCEPIECE_FILE).is_file()
    if has_pieces and not (folder / "tokenizer.json").is_file() and not find_spec("sentencepiece"):
        raise InputError(f"the tokenizer in {folder} needs two packages: pip install sentencepiece protobuf")
    try:
        settings = read_json(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).is_file() else {}
        kind: Any = (
            XLMRobertaTokenizer
            if has_pieces or settings.get("tokenizer_class") == MULTILINGUAL_CLASS
            else AutoTokenizer
        )
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        tokenizer = None
    # From a folder without its files, transformers builds an empty tokenizer.
    if tokenizer is None or len(tokenizer) < 256 or tokenizer.pad_token_id != pad_token_id:
        raise InputError(f"{folder} has no tokenizer that fits the model; name one with --processor-path")
    return tokenizer


def tokenizer_state(tokenizer: Any) -> dict[str, Any]:
    return dict(json.loads(tokenizer.backend_tokenizer.to_str()))


def text_tokenizer(tokenizer: Any, *, with_added_words: bool) -> Tokenizer:
    """Gives exact offsets, adds nothing, and spells out special tokens that occur in the text."""
    state = tokenizer_state(tokenizer)
    if state["model"]["type"] == "Unigram":  # It would find them among its pieces, but none with a space can match.
        special = set(tokenizer.all_special_tokens)
        state["model"]["vocab"] = [
            [" " * (piece in special) + piece, score] for piece, score in state["model"]["vocab"]
        ]
    words = [token for token in state["added_tokens"] if with_added_words and not token["special"]]
    plain = Tokenizer.from_str(json.dumps(state | {"post_processor": None, "added_tokens": words}))
    plain.no_truncation()
    plain.no_padding()
    return plain


def save_with_entities(tokenizer: Any, vocabulary: Vocabulary, max_mention_length: int, folder: Path) -> None:
    """As LUKE's or mLUKE's tokenizer, with the entity vocabulary where the hub's checkpoints have it."""
    # Older vocabularies lack [MASK2], which the tokenizer insists on and question answering never uses.
    absent = [name for name in SPECIAL_ENTITIES if name not in vocabulary]
    entities = vocabulary | dict.fromkeys(absent, vocabulary.get("[MASK]", 0))
    model = tokenizer_state(tokenizer)["model"]
    if model["type"] == "BPE":
        LukeTokenizer(
            vocab=model["vocab"],
            merges=[tuple(pair) for pair in model["merges"]],
            entity_vocab=entities,
            max_mention_length=max_mention_length,
            add_prefix_space=getattr(tokenizer, "add_prefix_space", False),
        ).save_pretrained(folder)
    else:
        tokenizer.save_pretrained(folder)
        own = {"tokenizer_class": MULTILINGUAL_CLASS, "max_mention_length": max_mention_length}
        write_json(folder / SETTINGS_FILE, read_json(folder / SETTINGS_FILE) | own)
    write_json(folder / ENTITY_FILE, entities)
