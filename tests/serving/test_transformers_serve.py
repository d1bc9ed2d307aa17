"""Starts `transformers serve` with the line in an export's card, and asks it through its OpenAI API."""

import base64
import contextlib
import importlib.util
import io
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.helpers import Recipe, free_port, noise, predictions, read_json, read_lines, write_six_rows

openai = pytest.importorskip("openai", reason="`nox -s serving` installs what the server needs")
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("fastapi"), reason="the server needs fastapi")

GLM, OCR = Recipe("glm4v_moe"), Recipe("deepseek_ocr2")
SECONDS_TO_START = 300


def block(folder, start):
    tokens = MarkdownIt().parse((folder / "README.md").read_text(encoding="utf-8"))
    return next(token.content for token in tokens if token.type == "fence" and token.content.startswith(start))


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")


@contextlib.contextmanager
def serving(folder, log, *flags):
    """Yields a client. The server runs in `folder`, with its card's line, on a free port of the CPU."""
    port, words = free_port(), shlex.split(block(folder, "transformers serve"))
    assert words[words.index("--host") + 1] == "127.0.0.1"
    command = [Path(sys.executable).with_name(words[0]), *words[1:], "--port", str(port), "--device", "cpu", *flags]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + SECONDS_TO_START
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    finally:
        server.terminate()
        try:
            server.wait(60)
        finally:
            server.kill()


def ask_as_the_card_says(folder, client, picture):
    """Returns what the card's client prints, and the server's reply."""
    code = block(folder, "import base64")
    assert "127.0.0.1:8000" in code
    code, names = code.replace("127.0.0.1:8000", f"127.0.0.1:{client.base_url.port}"), {}
    for name in ('"a.png"', '"page.png"'):
        code = code.replace(name, repr(str(picture)))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return printed.getvalue().removesuffix("\n"), names["reply"]


def ask(client, folder, row, **options):
    """With only the row's image and its question."""
    image = base64.b64encode((folder / row["images"][0]).read_bytes()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
        {"type": "text", "text": row["messages"][0]["content"].removeprefix("<image>")},
    ]
    [choice] = client.chat.completions.create(
        model=".", messages=[{"role": "user", "content": content}], **options
    ).choices
    return choice


def test_a_moved_export_answers_real_questions_as_predict_does(real_data, tmp_path):
    data, moved = real_data / "chat/vqa_rad", tmp_path / "elsewhere"
    shaping = ["--system", "You are a radiologist.", "--max-pixels", 112 * 112]
    flags = [
        "--config",
        "lora",
        "--load",
        "tiny",
        "--data-path",
        data / "train.jsonl",
        "--lr",
        5e-3,
        "--train-iters",
        400,
    ]
    GLM(flags, shaping, "--train-part", "lm_head", "--save", tmp_path / "run")
    GLM("export", "--load", tmp_path / "run", "--merge")
    (tmp_path / "run/merged").rename(moved)
    shutil.rmtree(tmp_path / "run")
    GLM("predict", "--load", moved, "--data-path", data / "test.jsonl", "--save", tmp_path / "out")
    with serving(moved, tmp_path / "server.log") as client:
        choices = [ask(client, data, row) for row in read_lines(data / "test.jsonl")]
        GLM(
            "eval",
            "--load",
            moved,
            "--eval-data-path",
            data / "test.jsonl",
            "--server",
            client.base_url,
            "--save",
            tmp_path / "served",
        )
    assert predictions(tmp_path / "served") == predictions(tmp_path / "out")
    assert [choice.message.content for choice in choices] == predictions(tmp_path / "out")
    assert len(choices) == 60 and len({choice.message.content for choice in choices}) > 1


def test_the_merged_demo_gives_its_held_out_answers(tmp_path):
    run = tmp_path / "run"
    GLM("--lora-rank", 16, "--train-part", "lm_head", "--no-eval-first", "--save", run)
    GLM("export", "--load", run, "--merge")
    rows, answers = read_lines(run / "demo-data/test.jsonl"), {}
    with serving(run / "merged", tmp_path / "server.log") as client:
        start = time.monotonic()
        for row in rows:
            choice = ask(client, run / "demo-data", row)
            assert choice.finish_reason == "stop"
            answers[row["id"]] = choice.message.content
        seconds = time.monotonic() - start

    assert answers == {row["id"]: row["prediction"] for row in read_lines(run / "predictions.jsonl")}
    right = sum(answers[row["id"]] == row["messages"][1]["content"] for row in rows)
    print(
        f"{len(answers)} answers equal the run's, {right} are right, in {seconds:.0f} s; the last was {choice.message}"
    )
    assert 100 * right / len(rows) == pytest.approx(read_json(run / "eval.json")["exact_match"])
    assert right > 0.9 * len(rows)


@pytest.mark.parametrize(
    ("recipe", "shaping", "asking"),
    [
        (GLM, ["--system", "Be 'brief'.", "--no-thinking", "--max-pixels", 56 * 56], ["--question", "What is it?"]),
        (OCR, ["--prompt", "Read 'this': <image>now"], []),
    ],
    ids=["glm", "ocr"],
)
def test_the_cards_request_has_the_runs_prompt_and_limits(tmp_path, recipe, shaping, asking):
    data, picture = write_six_rows(tmp_path)[recipe.name], noise(tmp_path / "large.png", 300, 150)
    short = ["--train-iters", 4, "--global-batch-size", 2, "--lr", 1e-3, "--max-new-tokens", 8]
    recipe("--load", "tiny", "--data-path", data, short, shaping, "--save", tmp_path / "run")
    recipe.may_cut_off("predict", "--load", tmp_path / "run", asking, "--images", picture, "--save", tmp_path / "out")
    folder = tmp_path / "run/export"
    with serving(folder, tmp_path / "server.log") as client:
        answer, reply = ask_as_the_card_says(folder, client, picture)
        for name, temperature in {"served": 0, "sampled": 2}.items():
            flags = ["--server", client.base_url, "--temperature", temperature, "--save", tmp_path / name]
            recipe.may_cut_off("predict", "--load", tmp_path / "run", asking, "--images", picture, flags)
    assert (
        [answer]
        == predictions(tmp_path / "out")
        == predictions(tmp_path / "served")
        != predictions(tmp_path / "sampled")
    )

    # A barely trained model may give that answer to other prompts too.
    code, names = block(folder, "from "), {}
    with contextlib.chdir(folder):
        exec(code.replace('"a.png"', '"../../large.png"').replace('"page.png"', '"../../large.png"'), names)
    assert reply.usage.prompt_tokens == names["inputs"]["input_ids"].shape[1]
