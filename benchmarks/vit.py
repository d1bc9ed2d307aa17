"""ViT-B/16 on photos, with LoRA and as a linear probe."""

from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoImageProcessor, ViTConfig, ViTForImageClassification, ViTImageProcessor

from material import Row, photos, read_rows, write_rows
from tunebook.core.seeds import seeded
from tunebook.recipes.vision_petl.config import Config
from workload import LEARNING_RATE, TrainerParts, Variant, Workload, accumulating, active_weights, workers

TOKENS, RANK = 197, 8
FLAGS = ("--no-augment", "--no-fit-head", "--val-ratio", "0", "--head-lr", str(LEARNING_RATE))
WHOLE_BATCH = Variant(flags=("--micro-batch-size", "16"))


def prepare(method: str, folder: Path, workload: Workload) -> float:
    rows = photos(workload.samples, folder)
    write_rows(folder / "data.jsonl", rows)
    classes = dict(enumerate(sorted({row["label"] for row in rows})))
    model = ViTForImageClassification(ViTConfig(id2label=classes, label2id={name: n for n, name in classes.items()}))
    model.save_pretrained(folder / "model")
    ViTImageProcessor().save_pretrained(folder / "model")
    # The last block matters only for the class token, and frozen weights need no gradient of their own.
    forward = 2 * active_weights(model.vit.layers[:-1]) * TOKENS * len(rows)
    return forward if method == "linear" else 2 * forward * workload.epochs


def stock(method: str, folder: Path, _variant: Variant) -> TrainerParts:
    processor = AutoImageProcessor.from_pretrained(folder / "model")
    model = ViTForImageClassification.from_pretrained(folder / "model")
    model.vit.requires_grad_(False)
    if method == "lora":
        settings = LoraConfig(
            r=RANK, lora_alpha=RANK, target_modules=["q_proj", "v_proj"], modules_to_save=["classifier"]
        )
        with seeded(Config.seed, "tuners"):  # for the recipe's first adapters
            model = get_peft_model(model, settings)

    def collate(rows: list[Row]) -> dict[str, torch.Tensor]:
        pixels = processor([Image.open(row["image"]).convert("RGB") for row in rows], return_tensors="pt")
        return {**pixels, "labels": torch.tensor([model.config.label2id[row["label"]] for row in rows])}

    return {"model": model, "train_dataset": read_rows(folder / "data.jsonl"), "data_collator": collate}


WORKLOADS = {
    "vit-lora": Workload(
        recipe="vision_petl",
        samples=48,
        batch_size=16,
        epochs=1,
        prepare=partial(prepare, "lora"),
        stock=partial(stock, "lora"),
        flags=(*FLAGS, "--method", f"lora:{RANK}"),
        tuned_on_cpu=Variant(trainer_arguments=accumulating(16, 8) | workers(1)),
        tuned_on_accelerator=Variant(trainer_arguments=workers(4)),
        techniques={
            "class token only": Variant(disabled=("tunebook.recipes.vision_petl.trainer.skip_unread_tokens",)),
            "small micro-batches on a CPU": WHOLE_BATCH,
        },
    ),
    "vit-linear": Workload(
        recipe="vision_petl",
        samples=16,
        batch_size=16,
        epochs=10,
        prepare=partial(prepare, "linear"),
        stock=partial(stock, "linear"),
        flags=(*FLAGS, "--method", "linear"),
        tuned_on_cpu=Variant(trainer_arguments=accumulating(16, 8) | workers(1)),
        tuned_on_accelerator=Variant(trainer_arguments=workers(4)),
        techniques={
            "cached backbone": Variant(flags=("--cache-gib", "0")),
            "small micro-batches on a CPU": WHOLE_BATCH,
        },
    ),
}
