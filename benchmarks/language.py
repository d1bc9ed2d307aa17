"""Plain transformers' side of the two text-writing workloads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.loss.loss_utils import ForCausalLMLoss

from material import Row, read_rows
from workload import TrainerParts

IGNORED = -100


def stock_parts(folder: Path, texts_of: Callable[[Any, Row], tuple[str, str, str]]) -> TrainerParts:
    """`texts_of` gives a row's picture, its prompt, and the supervised text after that. The tower is frozen."""
    processor = AutoProcessor.from_pretrained(folder / "model")
    model = AutoModelForImageTextToText.from_pretrained(folder / "model")
    model.model.requires_grad_(False).language_model.requires_grad_(True)

    def collate(rows: list[Row]) -> Any:
        pictures, prompts, answers = zip(*(texts_of(processor, row) for row in rows), strict=True)
        batch = processor(
            text=[prompt + answer for prompt, answer in zip(prompts, answers, strict=True)],
            images=[Image.open(picture).convert("RGB") for picture in pictures],
            padding=True,
            padding_side="right",
            return_tensors="pt",
        )
        ends = batch["attention_mask"].sum(dim=1, keepdim=True)
        lengths = torch.tensor([[len(processor.tokenizer.tokenize(answer))] for answer in answers])
        columns = torch.arange(batch["input_ids"].shape[1])
        return {**batch, "labels": batch["input_ids"].where((ends - lengths <= columns) & (columns < ends), IGNORED)}

    def token_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
        """The models' own loss. GLM's does not pass the count on, which would weigh accumulated samples equally."""
        return ForCausalLMLoss(outputs.logits, labels, outputs.logits.shape[-1], num_items_in_batch)

    rows = read_rows(folder / "data.jsonl")
    return {"model": model, "train_dataset": rows, "data_collator": collate, "compute_loss_func": token_loss}
