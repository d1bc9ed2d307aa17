"""Which weights train."""

from torch import nn

from tunebook.model import apply_patterns, freeze_groups

from .config import Config
from .model.pretrained import Pretrained

ENTITY_QUERIES = ("w2e_query", "e2w_query", "e2e_query")
GROUPS = {
    "entity_table": ("entity_embeddings.entity_embeddings.",),
    "entity_layers": ("luke.entity_embeddings.", *ENTITY_QUERIES),
    "word_embeddings": (".embeddings.",),
    "encoder": (".encoder.", ".transformer."),
    "head": ("qa_outputs.",),
}


def freeze(model: nn.Module, pretrained: Pretrained, config: Config) -> None:
    frozen = []
    if not (config.entities and pretrained.has_entities):
        frozen = ["entity_table", "entity_layers"]  # nothing reaches them
    elif config.freeze_entity_table and not pretrained.warm_start:
        frozen = ["entity_table"]
    freeze_groups(model, GROUPS, frozen)
    apply_patterns(model, config.freeze_part, config.train_part)
