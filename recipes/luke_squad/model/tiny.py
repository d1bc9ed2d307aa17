"""`--load tiny`: a small random LUKE. Its tokenizer covers any text, and knows the demo's words and entities."""

import re
from pathlib import Path

from tokenizers import pre_tokenizers
from transformers import LukeConfig, LukeModel, LukeTokenizer

from tunebook import seeded, write_json
from tunebook.model import save_tiny

from ..inputs.entities import new_vocabulary
from ..verbs.demo import CARGOES, FACTS, PORTS, SEAS
from .tokenizing import ENTITY_FILE

SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
SPACE = "Ġ"  # how byte-level vocabularies spell it


def tiny_tokenizer() -> LukeTokenizer:
    sentences = [text for sentence, question, _ in FACTS for text in (sentence, question)]
    words = sorted(set(re.findall(r"[A-Za-z]+", " ".join([*sentences, *PORTS, *SEAS, *CARGOES]))))
    spellings = [SPACE + word for word in words] + [word for word in words if word[0].isupper()]
    # Each word grows a letter at a time from its start.
    merges = list(dict.fromkeys((word[:end], word[end]) for word in spellings for end in range(1, len(word))))
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    entities = new_vocabulary({title: number for number, title in enumerate([*PORTS, *SEAS])})
    return LukeTokenizer(
        vocab={piece: number for number, piece in enumerate(pieces)}, merges=merges, entity_vocab=entities
    )


def write_tiny(folder: Path) -> None:
    tokenizer = tiny_tokenizer()
    config = LukeConfig(
        vocab_size=len(tokenizer),
        entity_vocab_size=len(tokenizer.entity_vocab),
        hidden_size=64,
        entity_emb_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=128,
        max_position_embeddings=514,
        type_vocab_size=1,
        initializer_range=0.08,
    )
    with seeded("tiny"):
        save_tiny(LukeModel(config, add_pooling_layer=False), folder)
    tokenizer.save_pretrained(folder)
    write_json(folder / ENTITY_FILE, tokenizer.entity_vocab)
