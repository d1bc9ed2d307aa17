"""--train-url and --data-url, against servers on loopback."""

import os
import threading
from contextlib import chdir
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import changed_tensors, read_json, steps
from tests.safety.hooks import after_step, before_each, saved_steps
from tunebook.sources.remote import Remote
from tunebook.training.uploads import bucket


def names(store):
    return {name.partition("/out/")[2] for name in store.files.find(store.url)}


def downloaded(store):
    return [path.partition("/out/")[2] for method, path in store.requests if method == "GET" and "distcp" in path]


def test_uploading_leaves_other_files(petl, store, tmp_path):
    flags = ["--train-url", store.url, "--save-interval", 1]
    petl(tmp_path / "run", flags, "--stop-at-step", 1)
    foreign = ["checkpoints/best/checkpoint.json", "checkpoints/notes", "checkpoints/step-1/notes", "export/README.md"]
    for name in foreign:
        store.files.pipe_file(f"{store.url}/{name}", b"mine")
    petl(tmp_path / "elsewhere", flags)
    assert all(store.files.cat_file(f"{store.url}/{name}") == b"mine" for name in foreign)
    assert {name.split("/")[1] for name in names(store) if name.endswith("distcp")} == {"step-5", "step-6"}


def test_another_runs_url_is_refused_before_anything_comes_down(petl, store, tmp_path):
    petl(tmp_path / "theirs", petl.scored, "--train-url", store.url, "--seed", 1)
    store.requests.clear()
    assert "--seed was 1" in petl(tmp_path / "mine", "--train-url", store.url, status=2)
    scoring = ["eval", "--load", tmp_path / "theirs", *petl.scored, "--save", tmp_path / "scores"]
    assert "holds a run" in petl.recipe.refuses(scoring, "--train-url", store.url)
    assert not downloaded(store) and {method for method, _ in store.requests} <= {"GET", "HEAD"}
    assert "resuming" not in petl(tmp_path / "mine", "--train-url", f"{store.url}-mine")


def test_a_second_job_is_refused_while_the_first_lives(petl, store, tmp_path):
    with bucket.Bucket(store.url).lease(tmp_path / "first"):
        assert "in use by the run in" in petl(tmp_path / "second", "--train-url", store.url, status=2)
    bucket.Bucket(store.url).write_json(bucket.LEASE_FILE, {"holder": "a killed job", "job": "1"})
    petl(tmp_path / "second", "--train-url", store.url)
    assert "uploaded.json" in names(store) and bucket.LEASE_FILE not in names(store)


def test_a_job_that_has_lost_its_lease_touches_nothing_more(petl, store, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket, "SECONDS_BETWEEN_RENEWALS", 60)
    take_over = partial(bucket.Bucket(store.url).write_json, bucket.LEASE_FILE, {"holder": "another", "job": "1"})
    with after_step(1, take_over):
        assert "taken over by the run in another" in petl(tmp_path / "run", "--train-url", store.url, status=1)
    assert names(store) == {bucket.LEASE_FILE} and saved_steps(tmp_path / "run") == [6]


def test_training_goes_on_during_an_upload_whose_checkpoint_stays(petl, tmp_path):
    go, flags = threading.Event(), ["--save-interval", 1, "--keep-checkpoints", 1, "--train-url", tmp_path / "bucket"]
    with before_each(Remote, "upload", lambda: go.wait(20) or pytest.fail("training waited")), after_step(6, go.set):
        assert "failed" not in petl(tmp_path / "run", flags)
    assert saved_steps(tmp_path / "bucket") == saved_steps(tmp_path / "run") == [6]


def test_only_the_checkpoint_that_is_needed_comes_down(petl, store, tmp_path):
    flags = ["--train-url", store.url, "--save-interval", 1, "--keep-checkpoints", 0]
    petl(tmp_path / "first", flags, "--stop-at-step", 4)
    petl(tmp_path / "second", flags)
    assert set(downloaded(store)) == {"checkpoints/step-4/__0_0.distcp"}
    assert sum(name.endswith("checkpoint.json") for name in names(store)) == 6
    store.requests.clear()
    petl.recipe("eval", "--load", store.url, petl.scored, "--save", tmp_path / "scores")
    assert not downloaded(store)


def on_a_node_of_its_own(root):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    (folder := root / os.environ["RANK"]).mkdir(parents=True, exist_ok=True)
    return chdir(folder)


def test_nodes_without_a_shared_folder_each_move_their_own_share(glm, store, tmp_path):
    """The exact match stays 0, so the best step is the first, which has to come down again."""
    flags = [*glm.scored, "--eval-interval", 1, "--export-best", "exact_match", "--train-iters", 4]
    flags += ["--ep-size", 2]  # which would otherwise follow the nodes
    glm.recipe.on_ranks(2, glm.on_two_ranks(tmp_path / "whole", flags))
    for name, stop in (("old", ["--stop-at-step", 3]), ("new", [])):
        line = glm.on_two_ranks("run", flags, "--train-url", store.url, stop)
        printed = glm.recipe.on_ranks(2, line, around=partial(on_a_node_of_its_own, tmp_path / name))
    run = tmp_path / "new/0/run"
    assert "resuming after step 3" in printed and steps(run) == steps(tmp_path / "whole")
    assert read_json(run / "export/args.json")["exported_step"] == 1
    assert not changed_tensors(run / "export", tmp_path / "whole/export")
    for rank in "01":
        assert {path.name for path in (tmp_path / "new" / rank).rglob("*.distcp")} == {f"__{rank}_0.distcp"}


def test_a_single_file_over_http_and_its_password(jobs, tmp_path):
    luke = jobs("luke_squad")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=luke.data.parent))
    server.RequestHandlerClass.func.log_message = lambda *_: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://me:hunter2@127.0.0.1:{server.server_port}"
    try:
        flags = ["--data-path", luke.data.name, "--pre-command", "true hunter2"]
        printed = luke(tmp_path / "run", flags, "--data-url", f"{url}/{luke.data.name}?token=hunter2")
        printed += luke(tmp_path / "other", "--data-url", f"{url}/absent.jsonl", status=1)
    finally:
        server.shutdown()
    luke(tmp_path / "local")
    assert steps(tmp_path / "run") == steps(tmp_path / "local")
    assert "hunter2" not in printed and f"***@127.0.0.1:{server.server_port}" in printed
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
