import importlib
import re

import pytest

from tests.helpers import Recipe, write_lines


def help_of(recipe, *verb):
    return Recipe(recipe)(*verb, "--help-all")


def flags_in(text):
    return set(re.findall(r"^  (--[\w.-]+)", text, re.MULTILINE))


def test_help_has_headed_groups_readable_types_and_the_recipes_defaults():
    text = " ".join(help_of("deepseek_ocr2").split())
    assert "optimizer: --lr NUMBER The peak learning rate (2e-4 for LoRA). Default: 5e-06." in text
    assert "--micro-batch-size N Samples per forward pass" in text and "--freeze-part TEXT ..." in text
    assert "--attn-impl eager|sdpa" in text and "{None}" not in text
    assert "--freeze-cfg.train-part.head" in flags_in(help_of("vision_petl", "compare"))


@pytest.mark.parametrize(
    ("verb", "shown", "hidden"),
    [
        ("train", "--lr --data-path --merge", "--question --world-size"),
        ("eval", "--eval-data-path --ep-size", "--lr --data-path --freeze-projector"),
        ("predict", "--question --max-new-tokens", "--eval-data-path --cut-long-samples"),
        ("export", "--merge --max-shard-gib", "--dtype --ep-size"),
        ("check", "--seq-length --max-pixels", "--save --epochs"),
        ("plan", "--world-size --recompute --data-path --eval-data-path", "--eval-interval --lr"),
    ],
)
def test_a_verb_shows_only_its_own_flags(verb, shown, hidden):
    flags = flags_in(help_of("glm4v_moe", verb))
    assert flags >= {*shown.split()} and not flags & {*hidden.split()}


@pytest.mark.parametrize("recipe", ["glm4v_moe", "deepseek_ocr2", "any_vlm", "luke_squad", "vision_petl"])
def test_every_setting_is_explained_under_some_verb(recipe):
    main = importlib.import_module(f"tunebook.recipes.{recipe}.__main__")
    shown = {flag.partition(".")[0] for verb in main.VERBS for flag in flags_in(help_of(recipe, verb))}
    settings = {
        "--" + name.replace("_", "-")
        for name in vars(main.Config())
        if not name.startswith(("more_", "undecided", "left_to_data"))
    }
    assert settings - shown == ({"--data-dir"} if recipe == "luke_squad" else set())


@pytest.mark.parametrize("recipe", ["glm4v_moe", "deepseek_ocr2", "any_vlm", "luke_squad", "vision_petl"])
def test_plain_help_has_the_flags_that_most_jobs_need(recipe):
    few, every = flags_in(text := Recipe(recipe)("--help")), flags_in(help_of(recipe))
    assert {"--load", "--data-path", "--lr", "--save"} < few < every and 15 <= len(few) <= 24
    assert "--help-all" in text and "--stall-minutes" in every - few


def test_a_flag_of_another_verb_parses_with_a_warning(tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"query": "?", "response": "Yes"}])
    flags = ["--config", "lora", "--load", "tiny", "--data-path", data, "--lr=1", "--no_shuffle", "--seq-length", 99]
    printed = Recipe("glm4v_moe")("check", flags)
    assert "warning: `check` does not use --num-workers, --lr, --no_shuffle\n" in printed and "no bad rows" in printed
