"""GRPO on conversations, whose positions have three axes, and scorers in GLM's verbs."""

import pytest

from tests.glm4v_moe import stock
from tests.helpers import assert_same_training, read_json, read_lines, write_lines
from tests.objectives import assert_gradients, first_gradients, first_groups, grpo_flags, grpo_loss


@pytest.fixture(scope="module")
def rl(job, chats):
    """Every other row has an answer."""
    rows = [row | {"messages": row["messages"][: -1 if n % 2 else None]} for n, row in enumerate(read_lines(chats))]
    return [
        *job,
        *grpo_flags(rows, chats.parent),
        "--train-iters",
        2,
        "--no-freeze-projector",
        "--no-freeze-vision-encoder",
    ]


def test_the_gradient_is_the_stock_models_also_with_expert_parallelism(glm, rl, base, chats, tmp_path):
    with first_gradients() as gradients, first_groups() as groups:
        glm(rl, "--beta", 0.2, "--save", tmp_path / "one")
    model, processor = stock.load(base)
    prompts = [stock.inputs(processor, row, chats.parent, prompt_only=True) for row in read_lines(chats)]
    assert_gradients(gradients, grpo_loss(groups, prompts, model), model)
    glm.on_ranks(2, [rl, "--beta", 0.2, "--ep-size", 2, "--save", tmp_path / "two"])
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_metrics_stand_beside_the_usual_scores_or_alone(glm, base, chats, tmp_path):
    flags = ["eval", "--load", base, "--max-new-tokens", 4, "--eval-data-path"]
    glm(flags, chats, "--metric", "edit", "exact", "--save", tmp_path / "both")
    scores = read_json(tmp_path / "both/eval.json")
    assert scores["exact"] == scores["exact_match"] and "edit" in scores["intervals"] and "loss" in scores

    checks = [{"type": "absent", "text": "never written"}, {"type": "present", "text": "never written"}]
    rows = [{"question": f"Row {n}?", "checks": checks[: n + 1]} for n in range(2)]
    printed = glm(
        flags, write_lines(tmp_path / "asked.jsonl", rows), "--metric", "checks", "--save", tmp_path / "alone"
    )
    assert read_json(tmp_path / "alone/eval.json")["checks"] == 75 and "not used" not in printed


def test_pairs_rejects_the_output_that_a_metric_finds_worst(glm, base, chats, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def mine(output, row):\n    return 999 if output == row['reference'] else len(output)"
    )
    flags = [
        "pairs",
        "--load",
        base,
        "--data-path",
        chats,
        "--max-new-tokens",
        4,
        "--no-thinking",
        "--save",
        tmp_path / "out",
    ]
    glm(flags, "--metric", f"{tmp_path / 'mine.py'}:mine")
    shortest = (tmp_path / "out/pairs.jsonl").read_text()
    glm(flags, "--metric", f"{tmp_path / 'mine.py'}:mine=-0.1", "stops=0")
    assert shortest and not (tmp_path / "out/pairs.jsonl").read_text()
