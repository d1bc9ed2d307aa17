"""Sampling, confidence, `chat` and `tunebook.load`."""

import io
import math

import pytest
import torch
from PIL import Image

import tunebook
from tests.documents import write_pages
from tests.glm4v_moe import stock
from tests.helpers import predictions, read_lines
from tunebook.conversations import chat_in_terminal


@pytest.fixture(scope="module")
def model(base):
    return tunebook.load(base, max_new_tokens=5, device="cpu")


def test_samples_depend_on_the_seed_and_not_on_the_batch(glm, base, chats, tmp_path):
    def answers(name, *flags):
        glm("predict", "--load", base, "--data-path", chats, "--max-new-tokens", 5, *flags, "--save", tmp_path / name)
        return predictions(tmp_path / name)

    drawn = answers("drawn", "--temperature", 1)
    assert drawn == answers("in-threes", "--temperature", 1, "--eval-batch-size", 3)
    assert drawn != answers("other", "--temperature", 1, "--seed", 1)
    assert drawn != answers("greedy") == answers("narrow", "--temperature", 1, "--top-p", 1e-6)
    assert "needs a --temperature" in glm.refuses("predict", "--top-p", 0.5)


def test_confidence_is_the_stock_models(base, chats, model):
    (reference, processor), row = stock.load(base), read_lines(chats)[2]
    batch = stock.inputs(processor, row, chats.parent, prompt_only=True)
    output = reference.generate(
        **batch, max_new_tokens=5, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = math.exp(torch.cat(output.logits).log_softmax(dim=-1).amax(dim=-1).mean())
    found = model.predict(row["messages"][:1], images=[chats.parent / name for name in row["images"]])
    assert found["confidence"] == pytest.approx(expected, rel=1e-4)


def test_the_forms_of_an_input(model, tmp_path):
    sheets = [Image.new("RGB", (56, 56), colour) for colour in ("red", "blue")]
    pdf = write_pages(tmp_path / "a.pdf", sheets)
    expected = model.predict("What?", images=sheets)
    parts = [*({"type": "image", "image": sheet} for sheet in sheets), {"type": "text", "text": "What?"}]
    assert model.predict("What?", images=str(pdf)) == expected == model.predict([{"role": "user", "content": parts}])
    second, plain = model.predict([{"query": "What?", "image": pdf, "page": 2}, "What?"])
    assert second["confidence"] == pytest.approx(model.predict("What?", sheets[1])["confidence"], rel=1e-4)
    assert plain["confidence"] == pytest.approx(model.predict("What?")["confidence"], rel=1e-4)
    assert model.predict("What?", temperature=2.0, seed=1) != model.predict("What?", temperature=2.0, seed=2)
    with pytest.raises(tunebook.InputError, match=r"gone\.png does not exist"):
        model.predict("What?", images="gone.png")
    with pytest.raises(tunebook.InputError, match="images of its own"):
        model.predict({"query": "What?", "image": pdf, "page": 1}, sheets)


def test_chat_remembers_the_conversation(glm, base, chats, model, monkeypatch):
    picture = chats.parent / "0-0.png"
    typed = f"/image gone.png\n/image '{picture}'\nWhat?\n\nWhy?\n/clear\nWhy?\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    printed = glm("chat", "--load", base, "--max-new-tokens", 5)

    turns = [{"role": "user", "content": "<image>What?"}]
    first = model.predict(turns, picture)["prediction"]
    second = model.predict(
        [*turns, {"role": "assistant", "content": first}, {"role": "user", "content": "Why?"}], picture
    )
    answers = [first, second["prediction"], model.predict("Why?")["prediction"]]
    assert "gone.png does not exist" in printed and len(set(answers)) == 3
    shown = printed.partition("/exit ends.")[2].partition("--data-dir)")[2].split("warning: the answer was cut")
    assert all(tunebook.printable(answer) in text for answer, text in zip(answers, shown[:3], strict=True))


def test_chat_goes_on_after_an_answer_that_was_cut_off_while_thinking(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Second?\n"))
    asked = []
    chat_in_terminal(lambda row, _show: (asked.append(row["messages"]) or "<think>Let me see", False), "First?", [])
    assert [*map(len, asked)] == [1, 1]
