"""Models from the two hubs and from URLs, through the real clients."""

import shutil
import subprocess
import sys

import fsspec
import pytest

from tests.helpers import Recipe, changed_tensors, read_json, tensors, write_lines
from tunebook.core.errors import InputError
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.tiny import tiny_writer
from tunebook.sources import find_source

GLM = Recipe("glm4v_moe")
HARDWARE = ["--world-size", 1, "--device-memory-gib", 8]
FILES = {"config.json": b"{}", "model.safetensors": b"1", "pytorch_model.bin": b"2", "old/model.safetensors": b"3"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_writer(Config())(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def training(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
    data = write_lines(tmp_path / "chats.jsonl", rows)
    return ["--data-path", data, "--train-iters", 1, "--global-batch-size", 1, "--lora-rank", 2]


def as_a_new_job(tmp_path):
    shutil.rmtree(tmp_path / "cache/hubs")


@pytest.mark.parametrize(("prefix", "branch"), [("", "main"), ("modelscope://", "master")])
def test_only_the_needed_files_come_down_and_the_cache_outlasts_an_outage(hub, tmp_path, prefix, branch):
    hub.models["a/b"] = {branch: FILES, "v1": {"config.json": b"[]", "pytorch_model.bin": b"0"}}
    find_source(f"{prefix}a/b", weights=False)
    assert hub.downloads == ["config.json"]
    folder = find_source(f"{prefix}a/b").folder
    assert hub.downloads == ["config.json", "model.safetensors"] and (folder / "model.safetensors").read_bytes() == b"1"
    assert (find_source(f"{prefix}a/b", revision="v1").folder / "pytorch_model.bin").read_bytes() == b"0"

    as_a_new_job(tmp_path)
    hub.is_down = not prefix  # ModelScope's client would retry for a minute.
    assert find_source(f"{prefix}a/b").folder == folder and len(hub.downloads) == 4


def test_a_cache_without_the_weights_does_not_stand_in(hub, tmp_path):
    hub.models["a/b"] = {"main": FILES}
    find_source("a/b", weights=False)
    hub.is_down = True
    with pytest.raises(InputError, match=r"did not finish.*lacks model.safetensors.*HF_ENDPOINT"):
        find_source("a/b")


def test_each_failure_gets_one_line(hub, training, tmp_path):
    hub.models |= {"a/b": {"main": FILES}, "a/gated": {"main": FILES}, "a/gguf": {"main": {"model.gguf": b"0"}}}
    hub.gated.add("a/gated")
    causes = {
        "is gated. Accept its terms": ["a/gated"],
        "neither a folder here nor a model": ["a/typo"],
        "a/typo is neither": ["modelscope://a/typo"],
        "has no revision v9": ["a/b", "--revision", "v9"],
        "no config and no weights": ["a/gguf"],
        "is for a model on a hub": [tmp_path, "--revision", "v9"],
        "not for tiny": ["tiny", "--revision", "v9"],
    }
    for cause, flags in causes.items():
        (line,) = GLM.refuses("plan", HARDWARE, "--load", flags).splitlines()
        assert cause in line


def test_one_rank_of_a_node_asks_the_hub(hub, monkeypatch):
    hub.models["a/b"] = {"main": FILES}
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    command = [sys.executable, "-c", "from tunebook.sources import find_source; print(find_source('a/b').folder)"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({rank.communicate()[0] for rank in ranks}) == 1 and not any(rank.returncode for rank in ranks)
    assert sorted(hub.downloads) == ["config.json", "model.safetensors"]
    assert hub.requests.count("/api/models/a/b") == 2  # for the config, and for the weights


def test_a_run_keeps_to_its_revision(hub, model, training, tmp_path):
    commit = hub.publish("a/b", model, "v1")
    hub.models["a/b"]["main"] = FILES
    GLM("--load", "a/b", "--revision", "v1", training, "--save", run := tmp_path / "run")
    args = read_json(run / "args.json")
    assert (args["settings"]["revision"], args["hub_commit"]) == ("v1", commit)
    assert read_json(run / "export/adapter_config.json")["revision"] == "v1"
    assert "**Its revision:** `v1`" in (run / "export/README.md").read_text()

    GLM("--load", run, training, "--save", tmp_path / "more")
    for tuned in (run, run / "checkpoints/step-1", tmp_path / "more", tmp_path / "more/checkpoints/step-1"):
        assert (find_source(str(tuned)).folder.name, find_source(str(tuned)).tuning["revision"]) == (commit, "v1")

    as_a_new_job(tmp_path)
    hub.models["a/b"] |= {"old": hub.models["a/b"]["v1"], "v1": FILES}
    with pytest.raises(InputError, match="Name the earlier commit with --revision"):
        find_source(str(run))
    assert find_source(str(run), revision=commit).folder.name == commit


def test_an_adapter_finds_its_base_on_modelscope(hub, model, training, tmp_path):
    hub.publish("a/b", model, "master")
    GLM("--load", "modelscope://a/b", training, "--warmup-ratio", 0, "--save", tmp_path / "run")
    GLM("export", "--load", tmp_path / "run", "--merge")
    assert 0 < len(changed_tensors(model, tmp_path / "run/merged")) < len(tensors(model))


@pytest.mark.parametrize("way", ["hub", "--load", "--checkpoint-url"])
def test_plan_and_a_wrong_flag_fetch_no_weights(hub, model, training, tmp_path, way):
    hub.publish("a/b", model)
    fsspec.filesystem("memory").put(f"{model}/", f"/{tmp_path.name}", recursive=True)
    flags = ["--load", "a/b"] if way == "hub" else [way, f"memory://{tmp_path.name}"]
    assert "GiB" in GLM("plan", flags, HARDWARE, "--seq-length", 32, "--lora-rank", 2)
    assert "--load needs --data-path" in GLM.refuses(flags)
    assert [*tmp_path.rglob("config.json")] and not [*tmp_path.rglob("*.safetensors")]
