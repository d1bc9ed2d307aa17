"""Staging, against an S3 server on loopback."""

import shutil

import pytest

from tests.helpers import changed_tensors, read_json, steps
from tests.store import serving_s3
from tunebook.sources import remote
from tunebook.sources.remote import Remote, StorageError


@pytest.fixture
def empty_store(monkeypatch, tmp_path):
    with serving_s3(monkeypatch, tmp_path) as store:
        yield store


@pytest.fixture
def store(empty_store, base, voyages):
    store = empty_store
    store.files.put(str(base), f"{store.bucket}/model", recursive=True)
    store.files.put(str(voyages), f"{store.bucket}/data/train.json")
    url = f"s3://{store.bucket}"
    store.flags = ["--checkpoint_url", f"{url}/model", "--data_url", f"{url}/data", "--train_url", f"{url}/out"]
    store.flags += [
        "--data-path",
        "train.json",
        "--eval-data-path",
        "train.json",
        "--train-iters",
        6,
        "--save-interval",
        2,
    ]
    store.uploaded = lambda: {name.partition("/out/")[2] for name in store.files.find(f"{store.bucket}/out")}
    return store


@pytest.fixture(scope="module")
def local(luke, base, voyages, tmp_path_factory):
    run = tmp_path_factory.mktemp("local")
    luke("--load", base, "--data-path", voyages, "--train-iters", 6, "--save", run)
    return run


def test_a_job_resumes_on_a_new_machine(luke, store, local, tmp_path):
    luke(store.flags, "--stop-at-step", 3, "--save", tmp_path / "first")
    shutil.rmtree(tmp_path / "cache")
    commands = [
        "--pre-command",
        'test -f "$TUNEBOOK_DATA/train.json"',
        "--post-command",
        'echo done > "$TUNEBOOK_SAVE/note"',
    ]
    assert "resuming after step 3" in luke(store.flags, commands, "--save", tmp_path / "second")
    assert steps(tmp_path / "second") == steps(local)

    store.files.get(f"{store.bucket}/out", str(tmp_path / "copy"), recursive=True)
    assert not changed_tensors(tmp_path / "copy/export", local / "export")
    assert {"note", "eval.json", "export/config.json"} <= read_json(tmp_path / "copy/uploaded.json")["files"].keys()
    assert sorted(path.name for path in (tmp_path / "copy/checkpoints").iterdir()) == ["step-4", "step-6"]

    url = f"s3://{store.bucket}"
    luke("eval", "--checkpoint-url", f"{url}/out", "--data-url", f"{url}/data/train.json", "--save", tmp_path / "eval")
    assert read_json(tmp_path / "eval/eval.json") == read_json(tmp_path / "second/eval.json")


def test_two_ranks_download_once(luke, store, tmp_path):
    luke.on_ranks(2, [store.flags, "--save", tmp_path / "run"])
    assert store.requests.count(("GET", f"/{store.bucket}/model/model.safetensors")) == 1
    assert {"checkpoints/step-6/__0_0.distcp", "checkpoints/step-6/__1_0.distcp", "uploaded.json"} <= store.uploaded()


def test_a_short_outage_is_retried(luke, store, tmp_path):
    store.fail_from, store.failures = "step-4/__0_0", 2
    printed = luke(store.flags, "--save", tmp_path / "run")
    assert "trying again" in printed and "upload failed" not in printed and "uploaded.json" in store.uploaded()


@pytest.mark.parametrize(("fail_from", "resumes_after"), [("__0_0.distcp", 2), ("export/model.safetensors", 6)])
def test_an_outage_in_mid_upload_loses_nothing(luke, store, local, tmp_path, fail_from, resumes_after):
    luke(store.flags, "--stop-at-step", 2, "--save", tmp_path / "run")
    store.fail_from, store.failures = fail_from, 10**6
    printed = luke(store.flags, "--save", tmp_path / "run", status=1)
    assert "error: the upload failed" in printed and f"still in {tmp_path / 'run'}" in printed
    assert not changed_tensors(tmp_path / "run/export", local / "export") and (tmp_path / "run/eval.json").exists()

    store.is_down = False
    assert not store.uploaded() & {"uploaded.json", "export/config.json", "eval.json"}
    assert f"resuming after step {resumes_after}" in luke(store.flags, "--save", tmp_path / "elsewhere")
    assert not changed_tensors(tmp_path / "elsewhere/export", local / "export") and "uploaded.json" in store.uploaded()


def test_bad_places_are_refused(luke, store, tmp_path):
    url = f"s3://{store.bucket}"
    assert "nothing there" in luke.refuses(store.flags, "--data-url", f"{url}/absent", "--save", tmp_path / "run")
    assert "is not a run" in luke.refuses(store.flags, "--train-url", f"{url}/model", "--save", tmp_path / "run")
    assert "status 3" in luke(store.flags, "--pre-command", "exit 3", "--save", tmp_path / "run", status=1)


def test_obs_is_addressed_by_host_and_without_checksums(luke, monkeypatch):
    monkeypatch.setenv("S3_ENDPOINT", "127.0.0.1:1")
    options = remote.s3_options("obs")
    assert options["endpoint_url"] == "https://127.0.0.1:1"
    assert options["config_kwargs"]["s3"] == {"addressing_style": "virtual"}
    assert options["config_kwargs"]["request_checksum_calculation"] == "when_required"
    monkeypatch.delenv("S3_ENDPOINT")
    assert "S3_ENDPOINT" in luke.refuses("--load", "tiny", "--data-url", "obs://bucket/data")


def test_a_server_with_only_the_first_listing_gives_every_file_or_an_error(store, monkeypatch):
    """As an OBS parallel file system, with pages of two keys."""
    names = ["a b", "a+b/1", "b", "c/d/é", "z"]
    store.files.pipe({f"{store.bucket}/{name}": b"1" for name in ["many-2/x", *(f"many/{name}" for name in names)]})
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    store.ignored_parameters = ("list-type", "continuation-token")
    assert {*Remote(f"s3://{store.bucket}/many").listing()} == {*names}
    assert "many-2/x" in Remote(f"s3://{store.bucket}").listing()
    assert [*Remote(f"s3://{store.bucket}/many/b").listing()] == [""]
    store.ignored_parameters += ("marker",)
    with pytest.raises(StorageError, match="beyond its first 2 files"):
        Remote(f"s3://{store.bucket}/many").listing()
