"""Loss and gradients against TRL's trainers, for a step at which the model has left its reference."""

import pytest
from PIL import Image

from tests.glm4v_moe import stock
from tests.helpers import Recipe, noise, steps, write_lines
from tests.objectives import assert_gradients, first_gradients, first_groups, grpo_flags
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


@pytest.mark.parametrize("beta", [0, 0.5])
def test_grpo(tmp_path, beta):
    """TRL is given the same outputs and rewards in place of its own."""
    glm, base = Recipe("glm4v_moe"), tmp_path / "base"
    write_tiny(base)
    rows = [{"prompt": row["prompt"], "images": row["images"]} for row in make_rows(tmp_path, 3, pictures=1)]
    flags = [*grpo_flags(rows, tmp_path), "--beta", beta, "--temperature", 0.9, "--max-new-tokens", 40, "--thinking"]
    flags += ["--load", base, "--train-iters", 3, "--global-batch-size", 3, "--lr", 1e-3, "--save", tmp_path / "run"]
    flags += ["--no-freeze-vision-encoder", "--no-freeze-projector"]
    glm(flags, "--stop-at-step", 2)
    glm("export", "--load", tmp_path / "run", "--save", tmp_path / "policy")
    with first_gradients() as gradients, first_groups() as groups:
        glm(flags)

    examples = [
        {"prompt": [*map(stock.with_parts, rows[n]["prompt"])], "images": [Image.open(tmp_path / f"{n}.png")]}
        for n, outputs, _ in groups
        for _ in outputs
    ]
    outputs, rewards = ([each for group in groups for each in group[place]] for place in (1, 2))
    assert len({*map(len, outputs)}) > 1
    policy, processor = stock.load(tmp_path / "policy")
    settings = {"num_generations": 3, "per_device_train_batch_size": 9, "temperature": 0.9, "router_aux_loss_coef": 0}
    trainer = trl.GRPOTrainer(
        policy,
        reward_funcs=lambda **_: rewards,
        args=trl.GRPOConfig(tmp_path / "trl", beta=beta, max_completion_length=40, **settings, **ON_CPU),
        train_dataset=datasets.Dataset.from_list([{"prompt": "unused"}]),
        processing_class=processor,
    )
    if beta:
        trainer.ref_model.load_state_dict(stock.load(base)[0].state_dict())
    trainer._generate_single_turn = lambda *_: (outputs, None, None)
    trainer.current_gradient_accumulation_steps = 1
    expected = trainer.compute_loss(policy.train(), trainer._generate_and_score_completions(examples))
    assert steps(tmp_path / "run")[2] == pytest.approx(expected.item(), abs=1e-5)
    assert_gradients(gradients, expected, policy)
