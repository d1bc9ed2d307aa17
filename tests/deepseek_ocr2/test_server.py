"""--server, with a stand-in that has the faults of real ones. tests/serving has a real one."""

import os
import signal
import threading
import time

import pytest
from PIL import Image

import tunebook
from tests.documents import write_pages
from tests.helpers import Recipe, free_port, noise, predictions, read_json, read_lines, write_lines
from tests.stand_in_server import completion, images_in, stand_in_server
from tunebook.vlm.remote import client

WIDTHS = [*range(40, 48)]
TEXTS = [f"width {width}" for width in WIDTHS]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(client, "RETRIES", client.RETRIES.new(backoff_factor=0))
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)


@pytest.fixture
def read(base, tmp_path):
    (tmp_path / "inbox").mkdir()
    write_pages(tmp_path / "inbox/a.pdf", [Image.new("RGB", (width, 40), "white") for width in WIDTHS[:2]])
    for width in WIDTHS[2:]:
        noise(tmp_path / f"inbox/b{width}.png", width, 40)
    return ["predict", "--load", base, "--images", tmp_path / "inbox", "--save", tmp_path / "out", "--server"]


@pytest.fixture
def score(base, tmp_path):
    rows = [{"image": noise(tmp_path / f"{w}.png", w, 40, w).name, "text": f"width {w}"} for w in WIDTHS]
    return ["eval", "--load", base, "--eval-data-path", write_lines(tmp_path / "a.jsonl", rows), "--max-new-tokens", 9]


def width_of(request):
    return images_in(request)[0].width


def reading(request):
    return completion(f"width {width_of(request)}")


def test_pages_go_out_with_the_prompt_a_few_at_a_time_and_come_back_as_markdown(ocr, read, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-server")
    with stand_in_server(lambda request: time.sleep(0.2) or reading(request)) as server:
        ocr(read, server.url, "--eval-batch-size", 3, "--prompt", "Read it.", "--max-new-tokens", 77)
    assert predictions(tmp_path / "out") == TEXTS and (tmp_path / "out/a.md").read_text() == "width 40\n\nwidth 41\n"
    assert server.most_at_once == 3 and server.keys == {None} and len(server.requests) == 8
    request = max(server.requests, key=width_of)
    assert images_in(request)[0].tobytes() == Image.open(tmp_path / "inbox/b47.png").tobytes()
    assert request.pop("messages")[0]["content"][1] == {"type": "text", "text": "Read it."}
    assert request == {"model": "mine", "max_tokens": 77, "temperature": 0}


@pytest.mark.parametrize(
    "fault",
    [
        (500, {"error": "out of memory"}),
        (400, {"error": "too long"}),
        (200, b"<html>a proxy's page</html>"),
        (200, {"choices": []}),
        completion(None),
        completion("half of", "abort"),
    ],
)
def test_a_failed_request_is_no_empty_page_and_only_it_is_sent_again(ocr, read, tmp_path, fault):
    failing = {41}
    with stand_in_server(lambda request: fault if width_of(request) in failing else reading(request)) as server:
        assert "failed on 1 row(s)" in ocr.refuses(read, server.url, "--on-bad-row", "skip")
        assert predictions(tmp_path / "out") == TEXTS[:1] + TEXTS[2:] and not (tmp_path / "out/a.md").exists()
        failing.clear()
        server.requests.clear()
        ocr(read, server.url)
    assert [*map(width_of, server.requests)] == [41] and predictions(tmp_path / "out") == TEXTS


def test_it_waits_as_long_as_it_is_told_and_outlasts_a_hiccup(ocr, read, tmp_path):
    faults, times = [(429, {}, {"Retry-After": 1}), None, (502, b"")], []

    def answer(request):
        times.append(time.monotonic())
        return faults.pop(0) if faults else reading(request)

    with stand_in_server(answer) as server:
        ocr(read, server.url + "/v1/", "--eval-batch-size", 1)
    assert times[1] - times[0] >= 1 and predictions(tmp_path / "out") == TEXTS


def test_a_server_that_goes_away_or_a_signal_stops_the_job_with_its_pages_kept(ocr, read, tmp_path):
    release = threading.Event()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.

    def hang(_request):
        os.kill(os.getpid(), signal.SIGINT)
        release.wait(60)

    later = [lambda _: (503, {})]
    with stand_in_server(lambda request: (reading if width_of(request) < 43 else later[0])(request)) as server:
        assert "answered with 503" in ocr(read, server.url, "--eval-batch-size", 1, status=1)
        later[0], start = hang, time.monotonic()
        assert "3 of 8" in ocr(read, server.url, "--eval-batch-size", 1, status=130) and time.monotonic() < start + 30
        later[0] = reading
        release.set()
        ocr(read, server.url)
    assert predictions(tmp_path / "out") == TEXTS


def test_only_a_loop_is_asked_again_even_of_a_strict_server(ocr, read, tmp_path):
    def answer(request):
        if "generation_config" in request:
            return 400, {"error": "unknown field"}
        if width_of(request) == 42 and not request["temperature"]:
            return completion("again " * 50, "length")
        return completion("long", "length") if width_of(request) == 43 else reading(request)

    with stand_in_server(answer) as server:
        assert "1 page(s) were cut off" in ocr.refuses(read, server.url)
    rows = read_lines(tmp_path / "out/predictions.jsonl")
    assert [row["prediction"] for row in rows if row["retried"]] == ["width 42"] and rows[3]["reached_cap"]


def test_the_key_comes_from_the_environment_and_goes_nowhere_else(ocr, read, tmp_path, monkeypatch):
    monkeypatch.setenv(client.KEY_VARIABLE, "dummy-key")
    with stand_in_server(lambda _: (401, {"error": "dummy-key\x1b[2J is wrong"})) as server:
        printed = ocr(read, server.url, status=1)
    assert server.keys == {"Bearer dummy-key"} and client.KEY_VARIABLE in printed and "dummy-key" not in printed
    with stand_in_server(reading) as other, stand_in_server(lambda _: (307, {}, {"Location": other.url})) as server:
        assert "answered with 307" in ocr(read, server.url, status=1) and not other.keys
    assert "dummy-key" not in ocr.refuses(read, "http://me:dummy-key@127.0.0.1:1")


def test_what_cannot_work_is_said_at_once(ocr, read, job):
    assert "does not answer" in ocr(read, url := f"http://127.0.0.1:{free_port()}", status=1)
    assert "cannot be sent" in ocr.refuses(read, url, "--no-repeat-ngram-size", 35)
    assert "only eval, predict and review" in ocr.refuses(job, "--server", url)
    with stand_in_server(reading, models=["base", "adapter"]) as server:
        assert "serves base, adapter" in ocr.refuses(read, server.url)
        ocr(read, server.url, "--server-model", "adapter")
    assert {request["model"] for request in server.requests} == {"adapter"}


def test_an_evaluation_compares_with_a_local_one_and_scores_no_part(ocr, score, tmp_path):
    ocr(score, "--save", tmp_path / "local")
    with stand_in_server(reading) as server:
        ocr(score, "--server", server.url, "--save", tmp_path / "served")
    assert read_json(tmp_path / "served/eval.json")["cer"] == 0
    assert (
        tunebook.diff(tmp_path / "local", tmp_path / "served", save=tmp_path / "diff")["scores"]["cer"]["b_is"]
        == "better"
    )
    with stand_in_server(lambda request: (400, {}) if width_of(request) == 44 else reading(request)) as server:
        assert "failed on 1 row(s)" in ocr.refuses(score, "--server", server.url, "--save", tmp_path / "partly")
    assert not (tmp_path / "partly/eval.json").exists()


@pytest.mark.parametrize("name", ["glm4v_moe", "any_vlm"])
def test_a_conversation_goes_out_without_its_last_answer(tmp_path, name):
    turns = zip(["user", "assistant"] * 2, ["<image>What?", "A cat.", "Sure?", "Yes."], strict=True)
    row = {
        "messages": [{"role": role, "content": text} for role, text in turns],
        "images": [noise(tmp_path / "a.png", 50, 40).name],
    }
    flags = ["eval", "--load", "tiny", "--system", "Be brief.", "--save", tmp_path / "out", "--eval-data-path"]
    with stand_in_server(lambda _: completion("<think>Hm.</think> Yes.")) as server:
        Recipe(name)(flags, write_lines(tmp_path / "a.jsonl", [row]), "--server", server.url)
        tools = {"tools": [{"type": "function", "function": {"name": "look", "parameters": {}}}]}
        assert "it has tools" in Recipe(name).refuses(
            flags, write_lines(tmp_path / "b.jsonl", [row | tools]), "--server", server.url
        )
    [request] = server.requests
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "user"]
    assert width_of(request) == 50 and read_json(tmp_path / "out/eval.json")["exact_match"] == 100
