"""GRPO with routed experts."""

from peft import PeftModel
from PIL import Image
from transformers import AutoProcessor

from tests.adapters import stock_model
from tests.helpers import assert_same_training, read_lines, steps
from tests.objectives import assert_gradients, first_gradients, first_groups, grpo_flags, grpo_loss
from tunebook.model.experts import to_file_layout


def test_the_gradient_of_the_experts_adapters_is_that_of_peft(ocr, job, base, pages, tmp_path, cpu_or_accelerator):
    flags = [*job, *grpo_flags(rows := read_lines(pages), pages.parent), "--lora-rank", 2, "--lr", 1e-2, "--beta", 1]
    ocr(flags, "--stop-at-step", 3, "--save", tmp_path / "run")
    ocr("export", "--load", tmp_path / "run", "--save", tmp_path / "policy")
    with first_gradients() as gradients, first_groups() as groups:
        ocr(flags, cpu_or_accelerator, "--save", tmp_path / "run")

    policy = PeftModel.from_pretrained(stock_model(base), tmp_path / "policy", is_trainable=True).base_model.model
    processor = AutoProcessor.from_pretrained(base)
    text = processor.tokenizer.bos_token + "<image>\nFree OCR."
    prompts = [processor(Image.open(pages.parent / row["image"]), text, return_tensors="pt") for row in rows]
    gradients = {name: to_file_layout(each) if each.ndim == 3 else each for name, each in gradients.items()}
    assert_gradients(gradients, grpo_loss(groups, prompts, policy, stock_model(base), beta=1), policy)
    assert any("experts" in name for name in gradients) and steps(tmp_path / "run", "kl")[3] > 1e-4


def test_a_4_bit_base_with_expert_parallelism_trains_as_one_process(ocr, job, pages, tmp_path):
    flags = [*job, *grpo_flags(read_lines(pages), pages.parent), "--lora-rank", 2, "--quantize", "nf4"]
    flags += ["--train-iters", 2, "--save"]
    ocr(flags, tmp_path / "one")
    ocr.on_ranks(2, [flags, tmp_path / "two", "--ep-size", 2])
    assert_same_training(tmp_path / "two", tmp_path / "one")
