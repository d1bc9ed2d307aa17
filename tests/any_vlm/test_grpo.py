"""`--objective grpo`, and scorers in the verbs."""

import re
import shlex

import pytest
from peft import PeftModel

from tests.any_vlm import families
from tests.helpers import ROOT, assert_same_training, changed_tensors, read_json, read_lines, steps, write_lines
from tests.objectives import assert_gradients, first_gradients, first_groups, grpo_flags, grpo_loss
from tunebook.vlm import Policy, forward
from tunebook.vlm.inputs.images import Images

EVERYTHING = ["--no-freeze-vision-encoder", "--no-freeze-projector"]


@pytest.fixture(scope="module")
def rl(job, chats):
    """Its rows have no answer."""
    rows = [row | {"messages": row["messages"][:-1]} for row in read_lines(chats)]
    return [*job, *grpo_flags(rows, chats.parent)]


def prompts_for(processor, chats):
    return [families.asked(processor, row, chats.parent) for row in read_lines(chats)]


def scorer(folder, body):
    (folder / "mine.py").write_text(f"calls = []\ndef mine(output, row):\n    calls.append(row)\n    {body}\n")
    return f"{folder / 'mine.py'}:mine"


@pytest.mark.parametrize(("name", "beta"), [("idefics3", 0.5), ("qwen3_vl", 0), ("gemma3", 0.5)])
def test_the_gradient_of_a_later_step_is_that_of_stock_models(vlm, rl, chats, tmp_path, name, beta, cpu_or_accelerator):
    base = families.write_family(name, tmp_path / "base")
    flags = [*rl, *EVERYTHING, "--load", base, "--beta", beta, "--temperature", 0.8, "--save", tmp_path / "run"]
    vlm(flags, "--recompute", "--stop-at-step", 1)
    vlm("export", "--load", tmp_path / "run", "--save", tmp_path / "policy")
    with first_gradients() as gradients, first_groups() as groups:
        vlm(flags, "--recompute", cpu_or_accelerator)
    (policy, processor), (reference, _) = families.load(tmp_path / "policy"), families.load(base)
    prompts = prompts_for(processor, chats)
    assert_gradients(gradients, grpo_loss(groups, prompts, policy, reference, beta=beta, temperature=0.8), policy)

    line, rewards = read_lines(tmp_path / "run/metrics.jsonl")[1], [each for _, _, own in groups for each in own]
    assert line["reward"] == pytest.approx(sum(rewards) / 12) == 2 * line["reward/luck"] and line["equal_groups"] == 25
    assert line["output_tokens"] == sum(len(each) for _, own, _ in groups for each in own) / 12
    assert line["sampler_gap"] < 1e-5 and 1 < line["entropy"] < 6 and line.get("kl", 1) > 1e-4


def test_a_loaded_adapter_is_the_reference(vlm, job, rl, base, chats, tmp_path):
    vlm(job, "--load", base, "--lora-rank", 2, "--lr", 3e-2, "--save", tmp_path / "tuned")
    flags = [*rl, "--load", tmp_path / "tuned", "--beta", 1, "--lr", 1e-2, "--save", tmp_path / "run"]
    vlm(flags, "--stop-at-step", 1)
    vlm("export", "--load", tmp_path / "run", "--save", tmp_path / "policy")
    with first_gradients() as gradients, first_groups() as groups:
        vlm(flags)
    policy, reference = (
        PeftModel.from_pretrained(families.load(base)[0], tmp_path / name, is_trainable=True).base_model.model
        for name in ("policy", "tuned/export")
    )
    prompts = prompts_for(families.load(base)[1], chats)
    assert_gradients(gradients, grpo_loss(groups, prompts, policy, reference, beta=1), policy)
    assert steps(tmp_path / "run", "kl")[0] < 1e-9 < steps(tmp_path / "run", "kl")[1]


def test_a_prompt_and_its_images_run_once_and_equal_rewards_not_at_all(vlm, rl, base, chats, tmp_path, monkeypatch):
    trained, encoded, layout_inputs, compute = [], [], forward.layout_inputs, Images._compute
    monkeypatch.setattr(forward, "layout_inputs", lambda *given: trained.append(given[2]) or layout_inputs(*given))
    monkeypatch.setattr(Images, "_compute", lambda *given: encoded.extend(given[3]) or compute(*given))
    monkeypatch.setattr(Policy, "draw", lambda *given, draw=Policy.draw: encoded.clear() or draw(*given))
    with first_groups() as groups:
        vlm(rl, "--load", base, "--train-iters", 1, "--no-cache-vision", "--save", tmp_path)
    prompts = [each["input_ids"].shape[1] for each in prompts_for(families.load(base)[1], chats)]
    assert sum(trained[-1]) == sum(prompts[n] + sum(map(len, outputs)) for n, outputs, _ in groups if n != 1)
    assert len(encoded) == 3
    assert (
        "Some groups of outputs at step 1" in (page := (tmp_path / "report.html").read_text()) and "Mean reward" in page
    )


def test_the_split_does_not_matter_and_a_resumed_run_has_the_same_bits(vlm, rl, base, chats, tmp_path):
    twice = ["--data-weights", 2, "--shuffle", "--global-batch-size", 5]  # Some row comes twice in each step.
    flags = [*rl, *twice, "--load", base, "--lr", 1e-4, "--beta", 0.1, "--no-freeze-projector", "--save"]
    vlm(flags, tmp_path / "whole")
    vlm(flags, tmp_path / "resumed", "--stop-at-step", 1)
    vlm(flags, tmp_path / "resumed")
    assert not changed_tensors(tmp_path / "whole/export", tmp_path / "resumed/export")
    splits = {"small": ["--micro-batch-size", 2], "context": ["--cp-size", 2], "tight": ["--micro-batch-tokens", 40]}
    vlm.on_ranks(2, *([flags, tmp_path / name, own] for name, own in splits.items()))
    for name in splits:
        assert_same_training(tmp_path / name, tmp_path / "whole")
        assert steps(tmp_path / name, "reward") == pytest.approx(steps(tmp_path / "whole", "reward"))
    assert "--reward was" in vlm.refuses(flags, tmp_path / "whole", "--reward", "stops")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("return {}['total']", "raised KeyError in line 5: 'total'"),
        ("return float('nan')", "gave nan"),
        ("return", "gave None"),
        ("while True: pass", "took longer than --scorer-seconds 1"),
        ("raise SystemExit", "has ended its process"),
    ],
)
def test_a_failing_reward_names_its_row_after_saving(vlm, rl, base, tmp_path, fault, message):
    body = f"if len(calls) < 14 or row['number'] != 2: return hash(output) % 7\n    {fault}"
    flags = [*rl, "--load", base, "--reward", scorer(tmp_path, body), "--scorer-seconds", 1, "--save", tmp_path / "run"]
    printed = vlm.refuses(flags)
    assert "numbered.jsonl, line 3" in printed and message in printed and "Step 1 is saved" in printed
    scorer(tmp_path, "return hash(output) % 7")
    assert "resuming after step 1" in vlm(flags)


def test_a_run_that_cannot_learn_stops_and_says_why(vlm, job, rl, base, tmp_path, monkeypatch):
    flags = ["--load", base, "--save", tmp_path / "run", "--objective", "grpo", "--reward"]
    for reward, message in {"teds": "none has a table", "edit=0": "weight of 0", "no.py:f": "no such file"}.items():
        printed = vlm.refuses(job, flags, reward)
        assert message in printed and "trainable" not in printed
    assert "it has no text" in vlm.refuses(rl, flags, "edit")
    assert "Most were cut off at --max-new-tokens 6" in vlm(job, flags, "exact", status=1)
    assert not (tmp_path / "run/export").exists()
    monkeypatch.setattr("tunebook.vlm.reinforcement.watch.MOST_EVEN_GROUPS", 16)
    assert "for 4 step(s)" in vlm(job, flags, "exact", "--train-iters", 100, "--save", tmp_path / "long", status=1)


def test_scorers_serve_evaluation_without_references_and_stay_out_of_exports(vlm, rl, base, chats, tmp_path):
    data, own = chats.with_name("numbered.jsonl"), scorer(tmp_path, "return len(output) / 10")
    flags = ["--eval-data-path", data, "--metric", own, "--export-best", "mine", "--eval-first", "--load", base]
    assert "trains on them" in vlm.refuses(
        rl,
        flags,
        "--eval-data-path",
        write_lines(data.with_name("same.jsonl"), read_lines(data)),
        "--save",
        tmp_path / "leak",
    )
    printed = vlm(rl, flags, "--save", tmp_path / "run")
    scores, rows = read_json(tmp_path / "run/eval.json"), read_lines(tmp_path / "run/predictions.jsonl")
    assert scores["mine"] == pytest.approx(sum(10 * len(row["prediction"].strip()) for row in rows) / 4)
    assert scores["reward"] == pytest.approx(2 * scores["luck"]) and "cer" not in scores and "not used" not in printed
    assert not any(b"mine.py" in file.read_bytes() for file in (tmp_path / "run/export").iterdir())
    assert "luck=2" in (tmp_path / "run/export/README.md").read_text()
    vlm("eval", "--load", tmp_path / "run", "--eval-data-path", chats, "--save", tmp_path / "plain")
    assert "mine" not in read_json(tmp_path / "plain/eval.json")


def test_check_shows_what_each_reward_gives(vlm, base, chats):
    printed = vlm(
        "check", "--load", base, "--data-path", chats, "--objective", "grpo", "--reward", "exact", "stops=0.5"
    )
    table = {words[0]: words[1:] for words in map(str.split, printed.splitlines()) if len(words) == 4}
    assert (table["exact"], table["stops"], table["reward"]) == (["1", "0", "0"], ["1", "1", "0"], ["1.5", "0.5", "0"])


def test_the_defaults_are_those_of_grpo(vlm, chats, base, tmp_path):
    flags = [*grpo_flags(read_lines(chats), tmp_path)[:4], "--data-path", tmp_path / "numbered.jsonl"]
    flags += [
        "--data-dir",
        chats.parent,
        "--load",
        base,
        "--max-new-tokens",
        4,
        "--epochs",
        2,
        "--save",
        tmp_path / "run",
    ]
    vlm(flags, "--stop-at-step", 1)
    vlm(flags)
    settings = read_json(tmp_path / "run/args.json")["settings"]
    assert (settings["draws"], settings["lr"]) == (8, 1e-6)
    assert "does not use --draws" in vlm(flags[4:], "--draws", 3, "--save", tmp_path / "sft")


def test_plan_counts_the_group_and_its_cache(vlm, rl, base, tmp_path):
    def plan(*flags):
        size = ["--world-size", 1, "--device-memory-gib", 8, "--max-new-tokens", 100, "--micro-batch-tokens", 10**5]
        vlm("plan", rl, "--load", base, size, *flags, "--save", tmp_path)
        return read_json(tmp_path / "plan.json")

    few, many = plan("--draws", 2), plan("--draws", 6, "--beta", 0.1)
    assert many["per_step"]["tokens"] - few["per_step"]["tokens"] == 4 * 4 * 100
    assert all(many["bytes_per_device"][part] > few["bytes_per_device"][part] for part in ("activations", "evaluation"))
    assert (
        many["host_bytes_per_node"]["reference"] == 4 * many["trainable"]
        and "reference" not in few["host_bytes_per_node"]
    )


@pytest.mark.scale
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_worked_example_learns_from_its_checker_alone(vlm, tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    example = (ROOT / "docs/rewards.md").read_text().partition("## A worked example")[2].partition("\n## ")[0]
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", example, re.DOTALL | re.MULTILINE):
        if code.startswith("# checker.py"):
            (tmp_path / "checker.py").write_text(code)
        elif language == "python":
            exec(code, {})
        for line in code.replace("\\\n", " ").splitlines() if language == "bash" else ():
            words = shlex.split(line, comments=True)[2:]
            if words[:1] != ["diff"]:
                vlm(words, ["--seed", seed] * bool(words))
    before, after = (
        read_json(tmp_path / f"runs/colours{place}/eval.json")["names_it"] for place in ("/before-training", "")
    )
    print(before, after)
    assert before < 50 and after >= 90
