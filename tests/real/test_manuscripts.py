"""The commands of any_vlm's README, with granite-docling on lines of medieval manuscripts."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import Trainer, TrainingArguments

import tunebook
from tests.any_vlm import families
from tests.any_vlm.test_published import GRANITE
from tests.helpers import Recipe, predictions, read_json, read_lines, steps
from tests.serving.test_transformers_serve import ask_as_the_card_says, no_proxy, serving  # noqa: F401
from tunebook.data.sampling import Order
from tunebook.model.lora import reset_lora

VLM = Recipe("any_vlm")
COMPARED_STEPS = 20


@pytest.fixture(scope="module")
def lines(real_data):
    return real_data / "ocr/manuscripts"


def tune(lines, folder, *flags):
    data = ["--data-path", lines / "train.jsonl", "--eval-data-path", lines / "test.jsonl"]
    VLM.shell("--config", "lora", "--load", GRANITE, data, *flags, "--save", folder, timeout=4 * 3600)
    return folder


@pytest.fixture(scope="module")
def run(lines, tmp_path_factory):
    return tune(lines, tmp_path_factory.mktemp("manuscripts") / "run")


def test_tuning_lowers_the_error_rate(run, tmp_path):
    """The test lines are from three manuscripts, which are too few for `diff` to say "better"."""
    print(cer := tunebook.diff(run, save=tmp_path)["scores"]["cer"])
    assert cer["interval"][1] < 0 and cer["b_is"] == "too few documents to tell"


def test_the_first_losses_are_those_of_trainer_with_peft(run, lines, tmp_path):
    args, rows, (model, processor) = (
        read_json(run / "args.json")["settings"],
        read_lines(lines / "train.jsonl"),
        families.load(GRANITE),
    )
    targets = r"model\.text_model\.layers\..*_proj"
    model = get_peft_model(
        model, LoraConfig(r=args["lora_rank"], lora_alpha=2 * args["lora_rank"], target_modules=targets)
    )
    reset_lora(model.base_model.model, args["seed"])
    order = Order(len(rows), args["global_batch_size"], args["seed"])

    def collate(batch):
        question = [{"type": "image"}, {"type": "text", "text": "Convert this page to docling."}]
        prompt = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        images = [[Image.open(lines / row["image"]).convert("RGB")] for row in batch]
        answers = [row["text"] + "<|end_of_text|>" for row in batch]
        texts = [prompt + answer for answer in answers]
        inputs = processor(images=images, text=texts, padding=True, padding_side="right", return_tensors="pt")
        ends = inputs["attention_mask"].sum(1, keepdim=True)
        lengths = torch.tensor([[len(processor.tokenizer.encode(answer))] for answer in answers])
        places = torch.arange(inputs["input_ids"].shape[1])
        return {**inputs, "labels": inputs["input_ids"].masked_fill((places < ends - lengths) | (places >= ends), -100)}

    total = args["epochs"] * order.steps_per_epoch
    warmup = math.ceil(args["warmup_ratio"] * total)
    assert warmup >= COMPARED_STEPS
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=args["lr"], weight_decay=0)
    settings = {"use_cpu": True, "remove_unused_columns": False, "report_to": "none", "save_strategy": "no"}
    settings |= {"logging_steps": 1, "train_sampling_strategy": "sequential", "disable_tqdm": True}
    trainer = Trainer(
        model,
        TrainingArguments(tmp_path, max_steps=COMPARED_STEPS, per_device_train_batch_size=order.batch_size, **settings),
        data_collator=collate,
        train_dataset=[rows[index] for step in range(COMPARED_STEPS) for index in order.indices(step + 1)],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / warmup)),
    )
    trainer.train()
    expected = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    print("largest difference", max(abs(ours - theirs) for ours, theirs in zip(steps(run), expected, strict=False)))
    assert steps(run)[:COMPARED_STEPS] == pytest.approx(expected, abs=1e-4)


def test_the_served_model_answers_as_predict_does(run, lines, tmp_path):
    VLM("export", "--load", run, "--merge")
    images = [lines / row["image"] for row in read_lines(lines / "test.jsonl")[::12]]
    VLM.may_cut_off(
        "predict", "--load", run / "merged", "--images", *images, "--no-retry-loops", "--save", tmp_path / "out"
    )
    # `predict` computes in fp32 on a CPU, and the server would take the checkpoint's bf16.
    with serving(run / "merged", tmp_path / "server.log", "--dtype", "float32") as client:
        served = [ask_as_the_card_says(run / "merged", client, image)[0] for image in images]
    assert served == [text.strip() for text in predictions(tmp_path / "out")]


def test_a_4_bit_base_is_not_clearly_worse(run, lines, tmp_path):
    small = tune(lines, tmp_path / "run", "--quantize", "nf4", "--no-eval-first")
    print(cer := tunebook.diff(run, small, save=tmp_path / "diff")["scores"]["cer"])
    assert cer["interval"][0] <= 0
