"""A 4-bit base, shared rows, LoRA's targets and the balancing loss."""

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoProcessor

from tests.adapters import stock_model, write_dequantised
from tests.helpers import assert_same_training, predictions, read_json, read_lines, steps, tensors, write_lines
from tunebook.recipes.deepseek_ocr2.loss import find_routers


def stock_loss(model, processor, row, folder):
    """A row's summed loss, and its number of targets."""
    prompt = processor(images=[Image.open(folder / row["image"])], text="<image>\nFree OCR.", return_tensors="pt")
    prompt.pop("attention_mask")
    answer = torch.tensor([processor.tokenizer.encode(row["text"] + processor.tokenizer.eos_token)])
    start = torch.tensor([[processor.tokenizer.bos_token_id]])
    input_ids = torch.cat([start, prompt.pop("input_ids"), answer], dim=1)
    labels = torch.cat([torch.full_like(input_ids[:, answer.shape[1] :], -100), answer], dim=1)
    return model(input_ids=input_ids, labels=labels, **prompt).loss * answer.shape[1], answer.shape[1]


@pytest.mark.parametrize("layout", ["transformers", "published"])
def test_4_bits_train_and_read_as_the_dequantised_weights(ocr, job, base, published, pages, tmp_path, layout):
    folder = base if layout == "transformers" else published[0]
    flags = [*job, "--lora-rank", 2, "--recompute", "--train-iters", 2, "--eval-data-path", pages]
    ocr(flags, "--load", folder, "--quantize", "nf4", "--save", tmp_path / "nf4")
    ocr(flags, "--load", write_dequantised(folder, tmp_path / "base"), "--save", tmp_path / "plain")
    assert_same_training(tmp_path / "nf4", tmp_path / "plain", tolerance=1e-5)
    assert predictions(tmp_path / "nf4") == predictions(tmp_path / "plain")


def test_adapters_on_the_tower_and_the_projector_load_in_peft(ocr, job, base, pages, tmp_path):
    flags = ["--lora-rank", 2, "--lora-targets", "tower", "projector", "--lr", 1e-2, "--train-iters", 2]
    ocr(job, flags, "--eval-data-path", pages, "--save", tmp_path)
    model, processor = (
        PeftModel.from_pretrained(stock_model(base), tmp_path / "export"),
        AutoProcessor.from_pretrained(base),
    )
    losses, counts = zip(*(stock_loss(model, processor, row, pages.parent) for row in read_lines(pages)), strict=True)
    assert read_json(tmp_path / "eval.json")["loss"] == pytest.approx(sum(losses).item() / sum(counts), abs=1e-5)
    moved = {name for name, weight in model.named_parameters() if "lora_B" in name and weight.any()}
    assert len(moved) == 2 * 4 + 2 * 7 + 1 and not any("language_model" in name for name in moved)


def test_the_balancing_loss_is_deepseeks(ocr, job, base, pages, tmp_path):
    """Each layer's, for each sample, and averaged over the batch."""
    ocr(job, "--router-aux-loss", 3, "--train-iters", 1, "--micro-batch-size", 1, "--save", tmp_path)
    model, processor, penalties = stock_model(base), AutoProcessor.from_pretrained(base), []

    def note(router, _inputs, outputs):
        load = outputs[2].flatten().bincount(minlength=router.num_experts) * router.num_experts / outputs[2].numel()
        penalties.append((load * outputs[0].softmax(dim=1).mean(dim=0)).sum())

    for router in find_routers(model):
        router.register_forward_hook(note)
    losses, counts = zip(
        *(stock_loss(model, processor, row, pages.parent) for row in read_lines(pages)[:2]), strict=True
    )
    plain = torch.autograd.grad(sum(losses) / sum(counts), find_routers(model)[0].weight, retain_graph=True)[0]
    (sum(losses) / sum(counts) + 3 * sum(penalties) / 2).backward()
    assert (find_routers(model)[0].weight.grad - plain).norm() > plain.norm()
    assert steps(tmp_path) == pytest.approx([sum(losses).item() / sum(counts)], abs=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert steps(tmp_path, "grad_norm") == pytest.approx([norm], rel=1e-5)


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.scale)])
def test_ranks_that_share_rows_match_one_process(ocr, job, pages, tmp_path, count):
    """Tiles lie on some ranks only, and one row has two pictures."""
    both = {"messages": [{"role": "user", "content": "<image><image>Read."}, {"role": "assistant", "content": "ab"}]}
    rows = [both | {"images": ["1.png", "0.png"]}, *read_lines(pages), {"prompt": "Spell cat", "text": "c a t"}]
    data = write_lines(pages.with_name("mixed.jsonl"), rows)
    flags = [*job, "--data-path", data, "--eval-data-path", data, "--router-aux-loss", 1, "--recompute"]
    ocr(flags, "--save", tmp_path / "one")
    ocr.on_ranks(count, [flags, "--cp-size", count, "--ep-size", 2, "--save", tmp_path / "shared"])
    assert_same_training(tmp_path / "shared", tmp_path / "one")
    assert predictions(tmp_path / "shared") == predictions(tmp_path / "one")
    torch.testing.assert_close(tensors(tmp_path / "shared/export"), tensors(tmp_path / "one/export"), atol=5e-4, rtol=0)
