"""DPO and SimPO against two stock models, and under every split of the work."""

import math
import shutil

import pytest
import torch
from peft import PeftModel

from tests.adapters import stock_model, write_dequantised
from tests.glm4v_moe import stock
from tests.helpers import assert_same_training, changed_tensors, read_json, read_lines, steps, write_lines
from tests.objectives import FIGURES, assert_step, figures_of, first_gradients

DPO = ["--objective", "dpo", "--beta", 0.3, "--sft-weight", 0.2, "--no-freeze-projector"]
SIMPO = ["--objective", "simpo", "--beta", 2.5, "--simpo-gamma", 1, "--no-freeze-projector"]
QLORA = ["--quantize", "nf4", "--lora-rank", 3]
ON_TWO_RANKS = {
    "one at a time": ["--ep-size", 1, "--micro-batch-size", 1, "--no-balance"],
    "experts": ["--ep-size", 2, "--recompute", "--micro-batch-tokens", 400],
    "context": ["--cp-size", 2],
}


@pytest.fixture(scope="module")
def pairs(chats):
    rows = [row | {"rejected_response": "no " * (n % 4) + "idea"} for n, row in enumerate(read_lines(chats))]
    return write_lines(chats.with_name("pairs.jsonl"), rows[:9])  # Step 3 has one pair, and so an idle rank.


@pytest.fixture(scope="module")
def paired(job, pairs):
    return [*job, "--data-path", pairs, "--train-iters", 4, "--lr", 3e-4, "--lr-schedule", "constant"]


@pytest.fixture(scope="module")
def runs(glm, paired, pairs, tmp_path_factory):
    folder, scored = tmp_path_factory.mktemp("preference"), ["--eval-data-path", pairs, "--eval-generate", 0]
    glm(paired, DPO, scored, "--save", folder / "dpo")
    glm(paired, SIMPO, "--save", folder / "simpo")
    glm(paired, DPO, QLORA, "--save", folder / "qlora")
    glm.on_ranks(
        2,
        *([paired, DPO, scored, flags, "--save", folder / name] for name, flags in ON_TWO_RANKS.items()),
        [paired, SIMPO, "--save", folder / "simpo on two"],
        [paired, DPO, QLORA, "--stop-at-step", 2, "--save", folder / "qlora resumed"],
    )
    glm(paired, DPO, QLORA, "--save", folder / "qlora resumed")
    return folder


def stock_scores(model, base, pairs, rows=slice(None)):
    processor = stock.load(base)[1]
    return [stock.pair_scores(model, processor, row, pairs.parent) for row in read_lines(pairs)[rows]]


@pytest.mark.parametrize("name", ["dpo", "qlora", *ON_TWO_RANKS])
def test_the_first_margin_is_zero(runs, name):
    likelihood = steps(runs / name, "chosen_log_probability")[0]
    assert steps(runs / name)[0] + 0.2 * likelihood == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("objective", ["dpo", "simpo"])
def test_every_gradient_of_a_later_step_is_that_of_two_stock_models(
    glm, paired, base, pairs, tmp_path, objective, cpu_or_accelerator
):
    flags = [*paired, *(DPO if objective == "dpo" else SIMPO), "--no-freeze-vision-encoder", "--save", tmp_path / "run"]
    glm(flags, "--stop-at-step", 3)
    glm("export", "--load", tmp_path / "run", "--save", tmp_path / "policy")
    with first_gradients() as gradients:
        glm(flags, cpu_or_accelerator)

    policy = stock_model(tmp_path / "policy")
    scores = stock_scores(policy, base, pairs, slice(4))
    if objective == "dpo":
        with torch.no_grad():
            before = stock_scores(stock_model(base), base, pairs, slice(4))
        expected = figures_of(scores, before, beta=0.3, sft_weight=0.2)
    else:
        expected = figures_of(scores, None, beta=2.5, gamma=1)
    assert abs(expected["margin"]) > 0.1
    assert_step(tmp_path / "run", 4, expected, policy, gradients)


def test_the_held_out_pairs_are_ranked_as_by_two_stock_models(runs, base, pairs):
    with torch.no_grad():
        after, before = (stock_scores(stock_model(each), base, pairs) for each in (runs / "dpo/export", base))
    expected, found = figures_of(after, before, beta=0.3), read_json(runs / "dpo/eval.json")
    assert [found[name] for name in FIGURES[1:]] == pytest.approx(
        [expected[name].item() for name in FIGURES[1:]], abs=1e-4
    )
    assert found["loss"] == pytest.approx(-torch.cat([chosen for chosen, _ in after]).mean().item(), abs=1e-5)


def test_the_reference_of_a_4_bit_run_is_its_4_bit_base(glm, paired, runs, base, pairs, tmp_path):
    glm(paired, DPO, QLORA, "--train-iters", 3, "--save", tmp_path / "three")
    rounded = write_dequantised(base, tmp_path / "base")
    with torch.no_grad():
        policy = PeftModel.from_pretrained(stock_model(rounded), tmp_path / "three/export")
        after, before = (stock_scores(each, base, pairs, slice(4)) for each in (policy, stock_model(rounded)))
    expected = figures_of(after, before, beta=0.3, sft_weight=0.2)
    assert steps(runs / "qlora")[3] == pytest.approx(expected["loss"].item(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "one"), [*((name, "dpo") for name in ON_TWO_RANKS), ("simpo on two", "simpo"), ("qlora resumed", "qlora")]
)
def test_two_ranks_train_as_one_process_does(runs, name, one):
    assert_same_training(runs / name, runs / one)
    for figure in set(FIGURES) - {"ranked_rightly"}:
        assert steps(runs / name, figure) == pytest.approx(steps(runs / one, figure), abs=1e-4)
    assert steps(runs / name, "ranked_rightly")[1:] == steps(runs / one, "ranked_rightly")[1:]
    if one == "dpo":
        margins = [read_json(runs / each / "eval.json")["margin"] for each in (name, one)]
        assert margins[0] == pytest.approx(margins[1], abs=1e-4)


@pytest.mark.parametrize("stored", ["kept", "deleted", "damaged"])
def test_a_resumed_run_keeps_its_first_reference(glm, paired, runs, tmp_path, stored):
    glm(paired, DPO, "--stop-at-step", 2, "--save", tmp_path)
    file = tmp_path / "reference-scores.npz"
    if stored == "deleted":
        file.unlink()
    elif stored == "damaged":
        file.write_bytes(file.read_bytes()[:100])
    assert ("which is the reference" in glm(paired, DPO, "--save", tmp_path)) == (stored != "kept")
    assert steps(tmp_path) == steps(runs / "dpo") and not changed_tensors(tmp_path / "export", runs / "dpo/export")


def test_a_loaded_run_is_the_reference_of_the_next(glm, paired, runs, tmp_path):
    glm(
        paired,
        "--objective",
        "dpo",
        "--sft-weight",
        0,
        "--load",
        runs / "qlora",
        "--train-iters",
        1,
        "--save",
        tmp_path,
    )
    assert steps(tmp_path) == pytest.approx([math.log(2)], abs=1e-5)


def test_a_short_run_scores_only_its_own_pairs(glm, paired, tmp_path):
    assert "scoring 4 pair(s)" in glm(paired, DPO, "--train-iters", 1, "--save", tmp_path)


def test_a_pairs_pictures_go_through_the_tower_once(glm, paired, tmp_path):
    def patches_seen(*flags):
        seen = []

        def count(module, inputs):
            if type(module).__name__.endswith("VisionPatchEmbed"):
                seen.append(len(inputs[0]))

        with torch.nn.modules.module.register_module_forward_pre_hook(count):
            glm(paired, "--no-freeze-vision-encoder", "--no-freeze-projector", *flags)
        return sum(seen)

    alone = patches_seen("--ignore-fields", "rejected_response", "--save", tmp_path / "sft")
    assert patches_seen("--objective", "simpo", "--save", tmp_path / "simpo") == alone > 0


def test_cached_pictures_change_nothing(glm, paired, tmp_path):
    glm(paired, "--objective", "dpo", "--save", tmp_path / "plain")
    glm(paired, "--objective", "dpo", "--cache-vision", "--save", tmp_path / "cached")
    assert_same_training(tmp_path / "cached", tmp_path / "plain", tolerance=1e-5)


def test_another_objective_cannot_resume_a_run(glm, paired, runs, tmp_path):
    copy = shutil.copytree(runs / "simpo", tmp_path / "run")
    assert "--objective" in glm.refuses(paired, DPO, "--save", copy)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "it is a preference pair, which needs --objective dpo"),
        (["--beta", 0.2], "--beta and --sft-weight need --objective"),
        (["--objective", "dpo", "--simpo-gamma", 1], "--simpo-gamma needs --objective simpo"),
        (["--objective", "dpo", "--beta", 0], "--beta"),
        (["--objective", "dpo", "--ignore-fields", "rejected_response"], "it has no rejected answer"),
    ],
)
def test_flags_that_do_not_go_with_the_rows_are_refused(glm, paired, tmp_path, flags, cause):
    assert cause in glm.refuses(paired, flags, "--save", tmp_path)
