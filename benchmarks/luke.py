"""LUKE at base size on SQuAD, with capitalised words as its entities."""

import json
import re
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LukeConfig, LukeForQuestionAnswering, LukeTokenizer

from material import learn_tokenizer, questions, write_rows
from tunebook.core.files import write_json
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.data import Window, open_windows
from tunebook.recipes.luke_squad.inputs.entities import new_vocabulary
from tunebook.recipes.luke_squad.model.pretrained import DEFAULT_MENTION_LENGTH, ENTITY_FILE, describe_pretrained
from tunebook.recipes.luke_squad.model.tiny import SPECIAL_TOKENS
from tunebook.sources.models import find_source
from workload import TrainerParts, Variant, Workload, accumulating, active_weights

LEARNED_TOKENS = 16_000  # makes a question with its passage about as long as RoBERTa's tokenizer does
NAME = re.compile(r"(?<=[a-z] )[A-Z][a-z]{3,}(?: [A-Z][a-z]+)*")
PADDING = {"input_ids": 1, "entity_position_ids": -1}


def prepare(folder: Path, workload: Workload) -> float:
    rows = questions(workload.samples)
    write_rows(folder / "data.jsonl", rows)
    learned = learn_tokenizer(sorted({row["context"] for row in questions(5000)}), LEARNED_TOKENS, SPECIAL_TOKENS)
    bpe = json.loads(learned.to_str())["model"]
    names = sorted({name for row in rows for name in NAME.findall(row["context"])})
    entities = new_vocabulary({name: number for number, name in enumerate(names)})
    tokenizer = LukeTokenizer(vocab=bpe["vocab"], merges=[*map(tuple, bpe["merges"])], entity_vocab=entities)
    tokenizer.save_pretrained(folder / "model")
    write_json(folder / "model" / ENTITY_FILE, entities)
    model = LukeForQuestionAnswering(LukeConfig(max_position_embeddings=514, type_vocab_size=1))
    model.save_pretrained(folder / "model")

    # A token meets two of a layer's four queries.
    unused = sum(2 * active_weights(layer.attention.self.query) for layer in model.luke.encoder.layer)
    tokens = sum(window.tokens + len(window.entities) for window in windows(folder))
    return 6 * (active_weights(model.luke.encoder) - unused) * tokens * workload.epochs


def windows(folder: Path) -> list[Window]:
    """transformers has no entity linking, so both sides use the recipe's."""
    config = Config()
    pretrained = describe_pretrained(config, find_source(str(folder / "model")))
    dataset = open_windows(folder / "data.jsonl", pretrained, config, training=True)
    return [dataset.load(index, 0) for index in range(len(dataset))]


def features(window: Window) -> dict[str, torch.Tensor]:
    first, end, entity_ids = torch.tensor(window.entities.tolist() or [[0, 0, 0]]).unbind(dim=1)
    positions = first[:, None] + torch.arange(DEFAULT_MENTION_LENGTH)
    return {
        "input_ids": torch.tensor(window.input_ids.tolist()),
        "attention_mask": torch.ones(window.tokens, dtype=torch.long),
        "entity_ids": entity_ids,
        "entity_attention_mask": (first < end).long(),
        "entity_position_ids": positions.masked_fill(positions >= end[:, None], -1),
        "start_positions": torch.tensor(window.answer[:1]),
        "end_positions": torch.tensor(window.answer[1:]),
    }


def pad(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {name: pad_sequence([row[name] for row in rows], True, PADDING.get(name, 0)) for name in rows[0]}


def stock(folder: Path, variant: Variant) -> TrainerParts:
    model = LukeForQuestionAnswering.from_pretrained(folder / "model", **variant.trainer_config)
    model.luke.entity_embeddings.entity_embeddings.requires_grad_(False)
    return {"model": model, "train_dataset": [*map(features, windows(folder))], "data_collator": pad}


WORKLOADS = {
    "luke": Workload(
        recipe="luke_squad",
        samples=48,
        batch_size=16,
        epochs=1,
        prepare=prepare,
        stock=stock,
        flags=(),
        tuned_on_cpu=Variant(trainer_arguments=accumulating(16, 1)),
        tuned_on_accelerator=Variant(trainer_arguments={"train_sampling_strategy": "group_by_length"}),
        techniques={"packing": Variant(flags=("--micro-batch-size", "1"))},
        # The stock loss lets padding in, and no two implementations draw the same dropout.
        exact=Variant(
            flags=("--dropout", "0"),
            trainer_arguments=accumulating(16, 1),
            trainer_config={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        ),
    )
}
