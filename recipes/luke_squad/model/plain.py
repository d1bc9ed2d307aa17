"""Encoders without entities, through transformers' own question-answering classes: the baseline for LUKE."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForQuestionAnswering, PreTrainedConfig, PreTrainedModel

from tunebook import InputError, first_few
from tunebook.hardware import to_device


@dataclass(frozen=True)
class Family:
    layers: str = "encoder.layer"  # below the base model
    separators: int = 1  # between question and passage
    has_segments: bool = False  # the passage has token type 1
    unused_positions: int = 0
    dropouts: tuple[str, ...] = ("hidden_dropout_prob", "attention_probs_dropout_prob")


ROBERTA = Family(separators=2, unused_positions=2)  # Its positions start after the padding id.
ENCODERS = {
    "bert": Family(has_segments=True),
    "distilbert": Family(layers="transformer.layer", dropouts=("dropout", "attention_dropout", "qa_dropout")),
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
}


def load_encoder(folder: Path, config: PreTrainedConfig) -> tuple[PreTrainedModel, set[str]]:
    """With the names that the checkpoint could not supply."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would report a new head as a problem.
    try:
        model, report = AutoModelForQuestionAnswering.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # On a GPU it would fetch code from the hub.
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder}: its weights cannot be read ({error})") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    if misfits := sorted(name for name, *_ in report["mismatched_keys"]):
        raise InputError(f"{folder}: the shapes of {first_few(misfits)} differ from what its config asks for")
    return model, set(report["missing_keys"])


def pad(
    words: Sequence[np.ndarray], passage_starts: Sequence[int] | None, pad_token_id: int, device: torch.device
) -> dict[str, torch.Tensor]:
    """The model's arguments, each [B, L]. With `passage_starts`, they include token types."""
    rows = [torch.from_numpy(ids).long() for ids in words]
    input_ids = pad_sequence(rows, batch_first=True, padding_value=pad_token_id)
    positions = torch.arange(input_ids.shape[1])
    inputs = {"input_ids": input_ids, "attention_mask": positions < torch.tensor([*map(len, rows)])[:, None]}
    if passage_starts:
        inputs["token_type_ids"] = (positions >= torch.tensor(passage_starts)[:, None]).long()
    return {name: to_device(tensor, device) for name, tensor in inputs.items()}


class PlainSpanLogits(nn.Module):
    """Gives [2, B, L] for start and end, with the padding ruled out."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = self.module(**inputs)
        logits = torch.stack([output.start_logits, output.end_logits]).float()
        return logits.masked_fill(~inputs["attention_mask"], -torch.inf)
