"""Continuous batching, draws, drafts and the chat's cache, against the stock model's `generate`."""

import contextlib
import io
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.helpers import figures, predictions, read_lines, write_lines
from tunebook import SamplingSettings
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources.models import find_source
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm import Dialogue, generate
from tunebook.vlm.generation import engine, slots
from tunebook.vlm.generation.ban import Ban
from tunebook.vlm.generation.stream import generate_rows

STOP, CAP = 0, 40
LENGTHS = [3, 40, 1, 17, 9, 2, 30, 5, 12, 1, 22]


@contextlib.contextmanager
def as_an_accelerator():
    with (
        mock.patch.object(engine, "runs_on_cpu", lambda _: False),
        mock.patch.object(slots, "runs_on_cpu", lambda _: False),
    ):
        yield


@pytest.fixture(params=[contextlib.nullcontext, as_an_accelerator], ids=["cpu", "accelerator"])
def either_path(request):
    with request.param():
        yield


@pytest.fixture(scope="module")
def loaded(base):
    return load_model(Config(device="cpu"), find_source(str(base)), training=False)


@pytest.fixture(scope="module")
def dataset(base, chats):
    return conversations(chats, stock.load(base)[1], Config(device="cpu", thinking=True), training=False)


@pytest.fixture(scope="module")
def expected(base, dataset):
    """The stock model's greedy tokens for each prompt alone."""
    model, found = stock.load(base)[0], []
    for sample in (dataset.load(index, 0) for index in range(len(dataset))):
        ids = sample.input_ids[None, : sample.prompt_length]
        marks = {"mm_token_type_ids": (ids == model.config.image_token_id).long()}
        written = model.generate(ids, **sample.media, **marks, max_new_tokens=CAP, do_sample=False, eos_token_id=STOP)
        found.append([token for token in written[0, ids.shape[1] :].tolist() if token != STOP])
    return found


@contextlib.contextmanager
def passes():
    """The numbers of tokens in each pass of prompts, and of rows and tokens in each other pass."""
    seen = {"prompts": [], "rows": [], "tokens": []}

    def prompts(model, samples, *args, plain=engine.run_prompts, **kwargs):
        seen["prompts"].append(len(samples))
        return plain(model, samples, *args, **kwargs)

    def tokens(model, cache, spans, given, *args, plain=engine.run_tokens):
        seen["rows"].append(len(spans))
        seen["tokens"].append(len(given))
        return plain(model, cache, spans, given, *args)

    with mock.patch.object(engine, "run_prompts", prompts), mock.patch.object(engine, "run_tokens", tokens):
        yield seen


def stream(loaded, dataset, rows, indices=range(11), draws=1, **options):
    """Each sample's outputs, as tokens."""
    generator = partial(generate, **{"stop_tokens": [STOP], "max_new_tokens": CAP} | options)
    config = Config(device="cpu", eval_batch_size=rows, num_workers=0)
    parts = generate_rows(
        loaded, dataset, [*indices], config, generator, lambda _, outputs: [o.tokens for o in outputs], draws=draws
    )
    return [outputs for _, outputs in sorted(item for part in parts for item in part.items())]


def at_lengths(sample, tokens):
    return len(tokens) >= LENGTHS[sample.index]


def test_a_finished_rows_place_goes_to_the_next_prompt(loaded, dataset, expected, either_path):
    with passes() as seen, mock.patch.object(engine, "SlotCache", wraps=engine.SlotCache) as caches:
        found = stream(loaded, dataset, 3, [9, *range(9), 10], watch=at_lengths, drafts=False)
    assert found == [[tokens[:length]] for tokens, length in zip(expected, LENGTHS, strict=True)]
    # In fixed batches of three, it would take 39 + 16 + 29 + 21 passes.
    assert max(seen["rows"]) == 3 and len(seen["rows"]) <= 64 and sum(seen["prompts"]) == 11
    assert [call.args[0] for call in caches.call_args_list if call.args] == [3]


def test_a_longer_prompt_than_the_slots_hold_gets_new_ones(loaded, dataset, expected, monkeypatch):
    monkeypatch.setattr("tunebook.vlm.generation.stream.sample_costs", lambda *_: torch.ones(1))
    with mock.patch.object(engine, "SlotCache", wraps=engine.SlotCache) as caches:
        assert stream(loaded, dataset, 2, [1, 2, 4], max_new_tokens=6) == [[expected[n][:6]] for n in (1, 2, 4)]
    assert len([call for call in caches.call_args_list if call.args]) == 2


def test_the_cache_takes_half_of_the_free_memory(loaded, dataset, expected, monkeypatch):
    token = 3 * 2 * 2 * 32 * 4  # three layers, and for keys and values two heads of 32 in fp32
    for free, least, most in [(1, 1, 1), (1000 * token, 3, 8), (2**40, 11, 11)]:
        monkeypatch.setattr(engine, "free_bytes", lambda _, free=free: free)
        with mock.patch.object(engine, "SlotCache", wraps=engine.SlotCache) as caches:
            assert stream(loaded, dataset, None, max_new_tokens=3) == [[tokens[:3]] for tokens in expected]
        for rows, length in (call.args for call in caches.call_args_list if call.args):
            assert least <= rows <= most and (rows == 1 or rows * length * token <= free / 2)


def test_a_score_filter_sees_each_sample_in_its_own_row(loaded, dataset, expected, either_path):
    lengths = torch.tensor([1, 7, 0, 3])

    def stop_at_lengths(written, scores):
        scores[:, STOP] = torch.where(lengths == written.shape[1], torch.inf, -torch.inf)
        return scores

    with evaluating(loaded.model, loaded.dtype):
        options = {"stop_tokens": [STOP], "max_new_tokens": 6, "score_filter": stop_at_lengths}
        outputs = generate(loaded.model, [dataset.load(n, 0) for n in range(4)], loaded.dtype, **options)
    assert [output.stopped for output in outputs] == [True, False, True, True]
    assert [output.tokens for output in outputs] == [expected[n][: min(6, lengths[n])] for n in range(4)]


def test_draws_share_their_prompt_and_depend_on_no_batch(loaded, dataset, expected, either_path):
    options = {"sampling": SamplingSettings(temperature=1), "max_new_tokens": 8, "watch": at_lengths}
    with passes() as seen:
        found = stream(loaded, dataset, 16, range(4), draws=5, likeliest_first=True, **options)
    assert sum(seen["prompts"]) == 4 and found[1][0] == expected[1][:8] and len({*map(tuple, found[1])}) == 5
    with passes() as seen:
        assert stream(loaded, dataset, 2, range(4), draws=4, **options) == [outputs[1:] for outputs in found]
    assert sum(seen["prompts"]) == 4
    with evaluating(loaded.model, loaded.dtype), passes() as seen:
        copies = generate(loaded.model, [dataset.load(3, 0)] * 4, loaded.dtype, stop_tokens=[STOP], **options)
    assert [output.tokens for output in copies] == found[3][1:] and seen["prompts"] == [1]


@pytest.mark.parametrize(
    "options",
    [{}, {"sampling": SamplingSettings(temperature=0.7, top_p=0.9)}, {"ban": Ban(2, 12)}],
    ids=["greedy", "sampled", "banned"],
)
def test_drafts_change_no_output(loaded, dataset, options, either_path):
    read = partial(stream, loaded, dataset, 2, range(3), **options)
    with passes() as plain:
        right = read(drafts=False)
    with passes() as drafted:
        assert read(hint=lambda sample: right[sample.index][0]) == right
    assert len(drafted["rows"]) < len(plain["rows"]) / 2

    def with_faults(sample):
        draw = random.Random(sample.index)
        return [token if draw.random() < 0.7 else draw.choice([7, STOP, 10**6]) for token in right[sample.index][0]]

    assert read(hint=with_faults) == right


def test_an_accelerator_is_waited_for_once_in_four_tokens_and_sorts_no_vocabulary(loaded, dataset):
    sample, vocabulary = dataset.load(1, 0), loaded.model.lm_head.out_features
    calls, plain = Counter(), torch.Tensor.tolist

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if args and torch.is_tensor(args[0]) and args[0].is_floating_point():
                calls["waits"] += func is torch.ops.aten._local_scalar_dense.default
                calls["sorts"] += func.overloadpacket is torch.ops.aten.sort and args[0].shape[-1] == vocabulary
            return func(*args, **kwargs or {})

    def tolist(tensor):
        calls["waits"] += tensor.is_floating_point()
        return plain(tensor)

    def count(top_p):
        options = {"sampling": SamplingSettings(temperature=1, top_p=top_p), "ban": Ban(3, 9), "drafts": False}
        with evaluating(loaded.model, loaded.dtype), Counting(), mock.patch.object(torch.Tensor, "tolist", tolist):
            generate(loaded.model, [sample] * 2, loaded.dtype, stop_tokens=[-1], max_new_tokens=17, **options)
        return calls.pop("waits"), calls.pop("sorts")

    with as_an_accelerator():
        assert count(top_p=1) == (1 + 4, 0) and count(top_p=0.9) == (1 + 4, 17)


def test_an_evaluation_runs_each_prompt_once_and_as_a_padded_one_scores(glm, base, chats, tmp_path):
    flags = ["eval", "--load", base, "--eval-data-path", chats, "--max-new-tokens", 5, "--save"]
    glm(flags, tmp_path / "padded", "--attn-impl", "eager")
    with passes() as seen, mock.patch("tunebook.vlm.generation.stream.next_token_loss", None):
        glm(flags, tmp_path / "slots")
    assert seen["prompts"] == [8, 3] and predictions(tmp_path / "slots") == predictions(tmp_path / "padded")
    assert figures(tmp_path / "slots") == pytest.approx(figures(tmp_path / "padded"), abs=1e-5)


def test_a_long_prompt_runs_alone(glm, base, tmp_path):
    lengths = [10, 200, 3000, 12, 210, 14]
    data = write_lines(tmp_path / "a.jsonl", [{"query": "x" * n, "response": "y"} for n in lengths])
    with passes() as seen:
        glm(
            "eval",
            "--load",
            base,
            "--eval-data-path",
            data,
            "--max-new-tokens",
            2,
            "--eval-batch-tokens",
            500,
            "--save",
            tmp_path / "out",
        )
    assert seen["prompts"] == [1, 2, 3]


def test_every_mesh_writes_what_one_process_does(glm, base, chats, tmp_path):
    """On an accelerator's path, with refills, draws that wait for a slot, and drafts on only some ranks."""
    flags = ["pairs", "--load", base, "--data-path", chats, "--max-new-tokens", 16, "--draws", 2, "--max-samples", 5]
    glm(flags, "--save", tmp_path / "one")
    meshes = {
        "sharded": ["--ep-size", 1, "--frozen-weights", "sharded", "--eval-batch-size", 2],
        "experts": ["--ep-size", 2, "--eval-batch-size", 4],
        "context": ["--cp-size", 2],
    }
    glm.on_ranks(
        2, *([flags, own, "--save", tmp_path / name] for name, own in meshes.items()), around=as_an_accelerator
    )
    one, *others = (
        sorted(each[1]["outputs"] for each in read_lines(tmp_path / name / ".tunebook-journal"))
        for name in ("one", *meshes)
    )
    assert len(one) == 5 and all(found == one for found in others)


def test_a_dialogue_runs_only_what_is_new(loaded, dataset, either_path):
    options = {"stop_tokens": [STOP], "max_new_tokens": 6}
    dialogue, first, shown = Dialogue(loaded, **options), dataset.load(2, 0), []

    def followed(sample, tokens):
        ids = torch.cat([sample.input_ids[: sample.prompt_length], torch.tensor(tokens)])
        positions = dataset.media.positions(ids.tolist(), sample.media)
        return replace(sample, input_ids=ids, positions=positions, prompt_length=len(ids))

    def prompts_run(sample):
        with passes() as seen:
            found = dialogue.answer(sample, lambda tokens: shown.append(len(tokens)))
        with evaluating(loaded.model, loaded.dtype):
            [alone] = generate(loaded.model, [sample], loaded.dtype, **options)
        assert found == alone and found.log_probabilities == pytest.approx(alone.log_probabilities, abs=1e-4)
        return len(seen["prompts"]), found.tokens

    count, answer = prompts_run(first)
    assert count == 1 and shown == [1, 2, 3, 4, 5, 6]
    assert prompts_run(followed(first, [*answer, 50, 51, 52]))[0] == 0
    assert prompts_run(followed(first, [*answer[:2], 60, 61]))[0] == 0  # The template has rewritten the answer.
    assert prompts_run(replace(first, media=first.media | {"pixel_values": -first.media["pixel_values"]}))[0] == 1
    assert prompts_run(followed(dataset.load(1, 0), [70] * 600))[0] == 1


def test_chat_reads_its_image_once(glm, base, chats, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?\nAnd?\n"))
    with passes() as seen:
        glm("chat", "--load", base, "--max-new-tokens", 5, "--question", "What?", "--images", chats.parent / "0-0.png")
    assert seen["prompts"] == [1]
