import shutil
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
from transformers.models.glm4v_moe.modeling_glm4v_moe import Glm4vMoeVisionModel

from tests.helpers import assert_same_training, changed_tensors, edit_json, noise, predictions, read_lines, write_lines
from tunebook.hardware import ranks
from tunebook.recipes.glm4v_moe.inputs.media import MediaEncoder
from tunebook.recipes.glm4v_moe.model import parts
from tunebook.training.step import TrainStep


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features"


def is_frozen(encoder):
    """The self-check's is not."""
    return not any(weight.requires_grad for weight in encoder.parameters())


@pytest.fixture
def tower_calls(monkeypatch):
    calls, forward = [], Glm4vMoeVisionModel.forward

    def noting(encoder, *args, **kwargs):
        calls.extend([None] * is_frozen(encoder))
        return forward(encoder, *args, **kwargs)

    monkeypatch.setattr(Glm4vMoeVisionModel, "forward", noting)
    return calls


def test_a_full_or_partial_cache_changes_nothing(glm, job, chats, cache, tower_calls, tmp_path):
    flags = [*job, "--eval-data-path", chats, "--no-eval-first", "--no-balance"]
    glm(flags, "--no-cache-vision", "--save", tmp_path / "plain")
    flags.append("--cache-vision")
    printed = glm.on_ranks(
        2, [flags, "--cache-gib", 5e-6, "--save", tmp_path / "partial"], [flags, "--save", tmp_path / "fills"]
    )
    assert "exceed --cache-gib" in printed and len([*cache.rglob("*.safetensors")]) == 5
    tower_calls.clear()
    glm(flags, "--save", tmp_path / "reads")
    assert not tower_calls
    next(cache.rglob("*.safetensors")).write_bytes(b"torn")
    glm(flags, "--micro-batch-size", 4, "--save", tmp_path / "damaged")
    assert tower_calls
    for name in ("partial", "fills", "reads", "damaged"):
        assert_same_training(tmp_path / name, tmp_path / "plain", tolerance=1e-5)
        assert predictions(tmp_path / name) == predictions(tmp_path / "plain")


def test_a_video_is_cached_with_its_timestamps(glm, job, real_data, tower_calls, tmp_path):
    video = real_data / "chat/llama_factory/mllm_demo_data/3.mp4"
    messages = [{"role": "user", "content": "<video>What?"}, {"role": "assistant", "content": "That."}]
    data = write_lines(tmp_path / "video.jsonl", [{"messages": messages, "videos": [str(video)]}])
    flags = [*job, "--data-path", data, "--video-max-frames", 6, "--train-iters", 2]
    glm(flags, "--cache-vision", "--save", tmp_path / "cached")
    assert len(tower_calls) == 1
    glm(flags, "--save", tmp_path / "by default")
    assert len(tower_calls) == 2
    glm(flags, "--no-cache-vision", "--save", tmp_path / "plain")
    assert_same_training(tmp_path / "by default", tmp_path / "plain", tolerance=1e-5)
    assert_same_training(tmp_path / "cached", tmp_path / "plain", tolerance=1e-5)


def test_the_key_covers_content_preprocessing_and_weights(glm, job, chats, tmp_path):
    data = shutil.copytree(chats.parent, tmp_path / "data") / chats.name

    def run(name, *flags):
        return glm(job, "--data-path", data, "--train-iters", 1, *flags, "--save", tmp_path / name)

    flags = ["--cache-vision"]
    assert "features of 5 file(s)" in run("first", *flags)
    assert "already in" in run("again", *flags)
    noise(data.parent / read_lines(data)[0]["images"][0], 40, 60, seed=99)
    assert "features of 1 file(s)" in run("content", *flags)
    assert "features of 5 file(s)" in run("pixels", *flags, "--max-pixels", 56 * 56)
    run("tuned", "--no-freeze-vision-encoder")
    assert "features of 5 file(s)" in run("weights", *flags, "--load", tmp_path / "tuned")
    assert "features of 5 file(s)" in run("overlay", *flags, "--load", tmp_path / "tuned/checkpoints/step-1")


def test_an_adapter_shares_its_bases_features_unless_it_touches_the_tower(glm, job, chats, tmp_path):
    flags = [*job, "--train-iters", 1]
    glm(flags, "--lora-rank", 2, "--cache-vision", "--save", tmp_path / "text")
    glm(flags, "--lora-rank", 2, "--lora-targets", "tower", "--save", tmp_path / "tower")
    glm(flags, "--lora-rank", 2, "--no-freeze-projector", "--save", tmp_path / "projector")
    assert "already in" in glm(flags, "--load", tmp_path / "text", "--cache-vision", "--save", tmp_path / "more")
    for name in ("text", "tower", "projector"):
        mining = ["pairs", "--load", tmp_path / name, "--data-path", chats, "--max-new-tokens", 4, "--draws", 1]
        glm(mining, "--save", tmp_path / "plain")
        assert ("already in" in glm(mining, "--cache-vision", "--save", tmp_path / f"{name} pairs")) == (name == "text")
        assert read_lines(tmp_path / f"{name} pairs/pairs.jsonl") == read_lines(tmp_path / "plain/pairs.jsonl")


def test_the_least_recently_used_features_make_room(glm, job, cache, tmp_path):
    flags = [*job, "--train-iters", 1, "--cache-vision"]
    glm(flags, "--save", tmp_path / "first")
    (first,) = cache.iterdir()
    limit = 1.2 * sum(path.stat().st_size for path in first.rglob("*.safetensors"))
    printed = glm(flags, "--max-pixels", 56 * 56, "--cache-gib", limit / 2**30, "--save", tmp_path / "second")
    assert "removing the cached features" in printed and "exceed" not in printed and not first.exists()


@pytest.mark.parametrize("flags", [["--no-freeze-projector"], ["--lora-rank", 2, "--train-part", "visual.blocks.0"]])
def test_a_tower_that_trains_is_refused(glm, job, tmp_path, flags):
    assert "these train: model.visual" in glm.refuses(job, flags, "--cache-vision", "--save", tmp_path / "run")


@contextmanager
def images_by_step():
    """How many this rank has encoded before step 1, in each step, and in what follows the last."""
    counts, forward, step = [0], Glm4vMoeVisionModel.forward, TrainStep.__call__

    def encode(encoder, pixels, grid_thw, **options):
        counts[-1] += len(grid_thw) * is_frozen(encoder)
        return forward(encoder, pixels, grid_thw, **options)

    with (
        mock.patch.object(Glm4vMoeVisionModel, "forward", encode),
        mock.patch.object(TrainStep, "__call__", lambda *args: counts.append(0) or step(*args)),
    ):
        yield counts


@contextmanager
def encoding_nothing_after_the_first_epoch():
    with images_by_step() as counts:
        yield
    assert all(own[1] and not any(own[4:]) for own in ranks.gather(counts))


def test_by_default_the_steps_encode_each_image_once(glm, job, chats, tmp_path):
    flags = [*job, "--eval-data-path", chats, "--no-eval-first", "--eval-interval", 4, "--train-iters", 6]
    glm(flags, "--no-cache-vision", "--save", tmp_path / "plain")
    with images_by_step() as counts:  # The workers load the second epoch before the first is over.
        glm(flags, "--num-workers", 2, "--save", tmp_path / "cached")
    assert counts == [0, 3, 0, 2, 0, 0, 0]
    assert_same_training(tmp_path / "cached", tmp_path / "plain", tolerance=1e-5)
    assert predictions(tmp_path / "cached") == predictions(tmp_path / "plain")


@pytest.mark.parametrize("weights", ["whole", "sharded"])
def test_ranks_fill_it_together(glm, job, tmp_path, weights):
    flags = [*job, "--no-balance", "--train-iters", 6]
    two = [flags, "--frozen-weights", weights, "--num-workers", 1, "--save", tmp_path / "two"]
    glm.on_ranks(2, two, around=encoding_nothing_after_the_first_epoch)
    glm(flags, "--no-cache-vision", "--save", tmp_path / "plain")
    assert_same_training(tmp_path / "two", tmp_path / "plain", tolerance=1e-5)


def test_a_resumed_run_is_bit_identical_after_the_cache_is_lost(glm, job, cache, tmp_path):
    flags = [*job, "--shuffle", "--train-iters", 6]
    glm(flags, "--save", tmp_path / "whole")
    glm(flags, "--stop-at-step", 3, "--save", tmp_path / "resumed")
    shutil.rmtree(cache)
    glm(flags, "--save", tmp_path / "resumed")
    assert not changed_tensors(tmp_path / "whole/export", tmp_path / "resumed/export")


@pytest.mark.parametrize("flags", [["--train-iters", 3], ["--no-freeze-projector"], ["--cache-gib", 0]])
def test_nothing_is_kept_that_would_not_be_used(glm, job, cache, tmp_path, flags):
    glm(job, flags, "--save", tmp_path / "run")
    assert not [*cache.rglob("*.safetensors")]


def test_an_encoder_with_dropout_runs_each_time(glm, job, base, cache, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    edit_json(base / "config.json", lambda config: config["vision_config"].update(attention_dropout=0.1))
    glm(job, "--load", base, "--save", tmp_path / "run")
    assert not [*cache.rglob("*.safetensors")]


def test_rows_that_share_an_image_have_it_encoded_once(glm, job, chats, tmp_path):
    rows = [{"query": f"<image>{n}?", "response": "a", "images": [str(chats.parent / "0-0.png")]} for n in range(8)]
    with images_by_step() as counts:
        glm(job, "--data-path", write_lines(tmp_path / "a.jsonl", rows), "--train-iters", 2, "--save", tmp_path / "run")
    assert counts == [0, 1, 0]


def test_a_recipe_that_changes_its_images_never_gets_the_old_features(glm, job, tmp_path, monkeypatch):
    glm(job, "--save", tmp_path / "before")
    plain = MediaEncoder.image
    monkeypatch.setattr(MediaEncoder, "image", lambda self, image, *rest: plain(self, image.rotate(180), *rest))
    glm(job, "--save", tmp_path / "cached")
    glm(job, "--no-cache-vision", "--save", tmp_path / "plain")
    assert_same_training(tmp_path / "cached", tmp_path / "plain", tolerance=1e-5)


def test_a_cache_that_cannot_be_written_stops_nothing(glm, job, cache, tmp_path):
    cache.parent.mkdir()
    cache.write_text("a file in the folder's place")
    assert glm(job, "--save", tmp_path / "run").count("cannot be written") == 1


def test_a_wrong_encoder_is_refused_also_with_the_flag(glm, job, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PARTS", replace(parts.PARTS, tower=lambda *a: parts.run_vision_encoder(*a).flip(0)))
    assert "the self-check found" in glm.refuses(job, "--cache-vision", "--save", tmp_path / "run")
