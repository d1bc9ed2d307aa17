"""The `pairs` verb."""

import base64
import json
import math
from dataclasses import replace

import pytest
from transformers import AutoProcessor

from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.glm4v_moe.test_videos import write_video
from tests.helpers import ROOT, noise, read_lines, steps, write_lines
from tunebook.data import Fields
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.verbs import pairs as verb
from tunebook.vlm import Output, read_conversation

SHORT = ["--max-new-tokens", 6, "--draws", 2]


@pytest.fixture(scope="module")
def mining(base, chats):
    return ["pairs", "--load", base, "--data-path", chats, *SHORT]


@pytest.fixture(scope="module")
def mined(glm, mining, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mined")
    assert "11 of 11 row(s) gave a pair" in glm(mining, "--save", folder)
    return folder / "pairs.jsonl"


def test_without_draws_the_stock_models_answer_is_rejected(glm, mining, base, chats, tmp_path):
    glm(mining, "--draws", 0, "--thinking", "--save", tmp_path)
    (model, processor), rows = stock.load(base), read_lines(chats)
    found = [row["rejected"][0]["content"] for row in read_lines(tmp_path / "pairs.jsonl")]
    assert found == [stock.answer(model, processor, row, chats.parent, 6) for row in rows]


def test_dpo_trains_on_the_file(glm, job, mined, tmp_path):
    printed = glm(
        job, "--data-path", mined, "--objective", "dpo", "--sft-weight", 0, "--train-iters", 1, "--save", tmp_path
    )
    assert "not used" not in printed and steps(tmp_path) == pytest.approx([math.log(2)], abs=1e-5)


def test_ranks_and_batches_change_nothing(glm, mining, mined, tmp_path):
    glm.on_ranks(2, [*mining, "--eval-batch-size", 2, "--save", tmp_path])
    assert read_lines(tmp_path / "pairs.jsonl") == read_lines(mined)


def test_it_resumes_and_a_new_measure_needs_no_new_answers(glm, mining, mined, tmp_path, monkeypatch):
    glm(mining, "--save", tmp_path)
    journal = tmp_path / ".tunebook-journal"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:5])[:-9])
    assert "resuming: 4 of 11" in glm(mining, "--save", tmp_path)
    assert read_lines(tmp_path / "pairs.jsonl") == read_lines(mined)

    monkeypatch.setattr(verb, "load_model", lambda *_, **__: pytest.fail("the model was loaded"))
    monkeypatch.setattr(verb, "badness", lambda conversation, output, fold_case: len(conversation.media))
    assert "4 of 11 row(s) gave a pair" in glm(mining, "--save", tmp_path)


def test_other_draws_are_not_taken_from_the_journal(glm, mining, tmp_path):
    glm(mining, "--max-samples", 2, "--save", tmp_path)
    assert "resuming" not in glm(mining, "--max-samples", 2, "--temperature", 0.5, "--save", tmp_path)


@pytest.mark.parametrize("held_out_by", ["--val-ratio", "--eval-data-path"])
def test_the_evaluation_rows_of_the_loaded_run_give_no_pair(glm, job, chats, tmp_path, held_out_by):
    some = write_lines(chats.with_name("some.jsonl"), read_lines(chats)[2:5])
    flags = [held_out_by, some if held_out_by == "--eval-data-path" else 0.3, "--no-eval-first"]
    glm(job, flags, "--train-iters", 1, "--seed", 5, "--save", tmp_path / "run")
    glm("pairs", "--load", tmp_path / "run", "--data-path", chats, *SHORT, "--save", tmp_path / "pairs")

    def number(prompt):
        return prompt[0]["content"][-1]["text"].rpartition("row ")[2]

    scored = {row["id"] for row in read_lines(tmp_path / "run/predictions.jsonl")}
    held_out = {2, 3, 4} if held_out_by == "--eval-data-path" else {int(each) - 1 for each in scored}
    found = [number(row["prompt"]) for row in read_lines(tmp_path / "pairs/pairs.jsonl")]
    assert held_out and found == [f"{n}?" for n in range(11) if n not in held_out]


def test_every_kind_of_row_keeps_its_prompt_and_its_answer(glm, base, tmp_path):
    for name in ("a.png", "frames/1.png", "frames/2.png"):
        noise(tmp_path / name, 200, 100)
    write_video(tmp_path / "a.mp4", range(10))
    lines = (ROOT / "docs/conversations.md").read_text().splitlines()
    rows = [json.loads(line) for line in lines if line.startswith('{"')]
    inline = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    rows.append({"query": "<image>Inline?", "response": "Yes.", "images": [inline], "max_pixels": 5000})
    data = write_lines(tmp_path / "rows.jsonl", rows)
    glm(
        "pairs",
        "--load",
        base,
        "--data-path",
        data,
        *SHORT,
        "--thinking",
        "--system",
        "Be exact.",
        "--save",
        tmp_path / "out",
    )

    processor, config = AutoProcessor.from_pretrained(base), Config()
    before = conversations(data, processor, replace(config, system="Be exact."), training=False)
    after = conversations(tmp_path / "out/pairs.jsonl", processor, config, training=False)
    assert len(after) == len(before) == len(rows)
    for given, pair in ((before.load(n, 0), after.load(n, 0)) for n in range(len(rows))):
        assert pair.input_ids.equal(given.input_ids) and pair.prompt_length == given.prompt_length
        assert pair.rejected.input_ids[: pair.prompt_length].equal(given.input_ids[: pair.prompt_length])
        assert pair.media.keys() == given.media.keys() and all(v.equal(pair.media[k]) for k, v in given.media.items())


@pytest.mark.parametrize(
    ("reference", "output", "expected"),
    [
        ("A cat.", Output("<think>Hm.</think>\nA cat.", True), 0),
        ("A cat.", Output("A bat.", True), 1 / 6),
        ("A cat.", Output("A ca", False), 0),
        ("A cat.", Output("A cat. A cat.", False), 2),
        ("[[0,0,100,100]]", Output("[[0,0,100,90]]", True), 0),
        ("[[0,0,100,100]]", Output("[[0,0,100,40]]", True), 0.6),
    ],
)
def test_the_measure(reference, output, expected, tmp_path):
    conversation = read_conversation(Fields({"query": "Q", "response": reference}, tmp_path))
    assert verb.badness(conversation, output, fold_case=False) == pytest.approx(expected)


def test_a_run_is_no_place_for_pairs(glm, job, mining, tmp_path):
    glm(job, "--train-iters", 1, "--save", tmp_path)
    assert "is a run, whose results must stay" in glm.refuses(mining, "--save", tmp_path)
