"""Loss and gradients against TRL's trainers, for a step at which the model has left its reference."""

import pytest
from PIL import Image

from tests.glm4v_moe import stock
from tests.helpers import Recipe, noise, steps, write_lines
from tests.objectives import assert_gradients, first_gradients
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny

trl = pytest.importorskip("trl", reason="`nox -s peers` installs it")
cpo, datasets = pytest.importorskip("trl.experimental.cpo"), pytest.importorskip("datasets")

ON_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


def take_third_step(folder, rows, *flags):
    """Returns the loss and the gradients. `folder`/policy has the weights before that step."""
    glm = Recipe("glm4v_moe")
    write_tiny(folder / "base")
    flags = [*flags, "--load", folder / "base", "--data-path", write_lines(folder / "pairs.jsonl", rows)]
    flags += ["--train-iters", 3, "--global-batch-size", len(rows), "--lr", 1e-4, "--save", folder / "run"]
    flags += ["--no-freeze-vision-encoder", "--no-freeze-projector", "--thinking"]
    glm(flags, "--stop-at-step", 2)
    glm("export", "--load", folder / "run", "--save", folder / "policy")
    with first_gradients() as gradients:
        glm(flags)
    assert abs(steps(folder / "run", "margin")[2]) > 0.1
    return steps(folder / "run")[2], gradients


def make_rows(folder, count, *, pictures):
    for n in range(count):
        prompt = [{"role": "user", "content": "<image>" * pictures + f"Row {n}?"}]
        prompt += [{"role": "assistant", "content": "Hm."}, {"role": "user", "content": "Well?"}] * (n % 2)
        images = [noise(folder / f"{n}.png", 60 + 30 * n, 70, n).name] * pictures
        yield {"prompt": prompt, "chosen": "word " * n + "end", "rejected": "no idea", "images": images}


def as_texts(row, processor):
    """GLM's template writes no token that ends the last answer, so TRL is given the texts with it."""
    prompt = processor.apply_chat_template([*map(stock.with_parts, row["prompt"])], add_generation_prompt=True)
    answers = {side: f"<think></think>\n{row[side]}<|user|>" for side in ("chosen", "rejected")}
    return {"prompt": prompt} | answers


# TRL's added likelihood is a mean over all chosen tokens of a batch, which for one pair is ours.
@pytest.mark.parametrize(("count", "sft_weight"), [(3, 0), (1, 0.4)])
def test_dpo(tmp_path, count, sft_weight):
    rows = [*make_rows(tmp_path, count, pictures=1)]
    loss, gradients = take_third_step(tmp_path, rows, "--objective", "dpo", "--beta", 0.2, "--sft-weight", sft_weight)

    (policy, processor), reference = stock.load(tmp_path / "policy"), stock.load(tmp_path / "base")[0]
    examples = [as_texts(row, processor) | {"images": [Image.open(tmp_path / row["images"][0])]} for row in rows]
    settings = {"beta": 0.2, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft_weight], "max_length": None}
    config = trl.DPOConfig(tmp_path / "trl", router_aux_loss_coef=0, **settings, **ON_CPU)
    trainer = trl.DPOTrainer(
        policy, reference, config, train_dataset=datasets.Dataset.from_list(examples), processing_class=processor
    )
    expected = trainer.compute_loss(policy, trainer.data_collator(examples))
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_gradients(gradients, expected, policy)


def test_simpo(tmp_path):
    """TRL's trainer for it takes no pictures."""
    rows = [*make_rows(tmp_path, 3, pictures=0)]
    loss, gradients = take_third_step(tmp_path, rows, "--objective", "simpo", "--beta", 2.5, "--simpo-gamma", 1)

    policy, processor = stock.load(tmp_path / "policy")
    tokenizer = processor.tokenizer
    tokenizer.eos_token, tokenizer.bos_token = "<|user|>", "[gMASK]"  # It adds those that a text lacks.
    settings = {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 1, "cpo_alpha": 0, "remove_unused_columns": False}
    texts = datasets.Dataset.from_list([as_texts(row, processor) for row in rows])
    config = cpo.CPOConfig(tmp_path / "trl", **settings, **ON_CPU)
    trainer = cpo.CPOTrainer(policy, config, train_dataset=texts, processing_class=tokenizer)
    expected = trainer.compute_loss(policy, trainer.data_collator([*trainer.train_dataset]))
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_gradients(gradients, expected, policy)
