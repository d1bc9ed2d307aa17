"""An export, a tracker, the log and the report hold no private file, path or secret."""

import json
import shutil
from types import SimpleNamespace

import pytest

from tests.helpers import edit_json, read_json
from tests.safety.hooks import contents, plant
from tunebook.console import without_secrets

BASE_KEY = "base_model_name_or_path"
EXPORTS = {
    "glm4v_moe": [["--merge"]],
    "deepseek_ocr2": [["--merge"]],
    "luke_squad": [[]],
    "vision_petl": [["--merge"], ["--export-format", "peft"], ["--export-format", "onnx"]],
}


@pytest.mark.parametrize("name", EXPORTS)
def test_the_only_path_in_an_export_is_an_adapters_base(jobs, tmp_path, monkeypatch, name):
    job, run, tracked = jobs(name), tmp_path / "run", {}
    tracker = SimpleNamespace(log=lambda *_, **__: None, finish=lambda: None)
    monkeypatch.setattr("tunebook.training.run.start_trackers", lambda *given: tracked.update(given[2]) or [tracker])
    flags = [*job.scored, "--train-iters", 2, "--data-dir", job.data.parent, "--pre-command", "true PRIVATE"]
    flags += ["--lora-rank", 2, "--system", "In confidence"] * (name == "glm4v_moe")
    job(run, flags, "--stop-at-step", 1)
    job(run, flags, "--allow-overlap", "--eval-data-path", shutil.copy(job.data, job.data.with_name("other.jsonl")))
    folders = [run / "export"]
    for number, options in enumerate(EXPORTS[name]):
        folders.append(tmp_path / str(number))
        job.recipe("export", "--load", run, options, "--save", folders[-1])

    for folder in folders:
        for file, content in contents(folder).items():
            if file in ("adapter_config.json", "tuning.json"):
                content = json.dumps(json.loads(content) | {BASE_KEY: None}).encode()
            assert not any(word.encode() in content for word in (str(tmp_path), "PRIVATE", "site-packages")), (
                folder / file
            )
        assert f"`{job.data.name}`" in (folder / "README.md").read_text()
    assert tracked["lr"] == 1e-3 and not any(word in str(tracked) for word in (tmp_path.name, "PRIVATE", "confidence"))


def test_an_export_has_the_models_own_files_only(glm, tmp_path):
    glm(tmp_path / "first", "--train-iters", 1)
    base = shutil.copytree(tmp_path / "first/tiny-base", tmp_path / "base")
    own = {"LICENSE", "modeling_own.py", "helper.py", "additional_chat_templates/tools.jinja"}
    plant(base, *own, "train.json", "notes.txt", "train.py", "prompt.jinja", "LICENSE_plates.json", "backup.model")
    (base / "modeling_own.py").write_text("from .helper import thing")
    edit_json(base / "config.json", lambda config: config.update(auto_map={"AutoModel": "modeling_own.Model"}))
    glm(tmp_path / "run", "--load", base, "--train-iters", 1)
    assert contents(tmp_path / "run/export").keys() == contents(tmp_path / "first/export").keys() | own

    plant(tmp_path, "credentials")
    (base / "LICENSE").unlink()
    (base / "LICENSE").symlink_to(tmp_path / "credentials")
    assert "which an export would publish" in glm(tmp_path / "other", "--load", base, status=2)


def test_an_adapter_carries_its_processor_in_place_of_the_path(glm, tmp_path):
    glm(tmp_path / "first", "--train-iters", 1)
    base, processor = tmp_path / "first/tiny-base", shutil.copytree(tmp_path / "first/tiny-base", tmp_path / "mine")
    template = processor / "chat_template.jinja"
    template.write_text(template.read_text().replace("[gMASK]<sop>", "[gMASK]<sop>Mine"))
    glm(
        tmp_path / "run",
        "--load",
        base,
        "--processor-path",
        processor,
        "--lora-rank",
        2,
        "--train-iters",
        1,
        glm.scored,
    )
    moved = shutil.move(tmp_path / "run/export", tmp_path / "moved")
    shutil.rmtree(processor)
    glm.recipe("eval", "--load", moved, glm.scored, "--save", tmp_path / "out")
    assert read_json(tmp_path / "out/eval.json")["loss"] == pytest.approx(read_json(tmp_path / "run/eval.json")["loss"])
    glm(tmp_path / "next", "--load", moved, "--train-iters", 1)
    assert "<sop>Mine" in glm.recipe("check", "--load", tmp_path / "next", "--question", "a")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("from s3://key:p@ss@host/a@b now", "from s3://***@host/a@b now"),
        ("s3://key:se/cr+et@bucket/a", "s3://***@bucket/a"),
        ("/home/https:/user:pass@host/a: no such file", "/home/https:/***@host/a: no such file"),
        ("https://h/a?X-Amz-Signature=1&part=2&sig=3", "https://h/a?***"),
        ("https://h/a?auth=1: 403, url='https://h/a?jwt=a.b.c'", "https://h/a?***: 403, url='https://h/a?***'"),
        ("mail me@example.org about token=1 in hf://owner/name@main or http://h:80/a@b", None),
    ],
)
def test_secrets_in_urls_are_hidden(text, shown):
    assert without_secrets(text) == (shown or text) == without_secrets(without_secrets(text))


@pytest.mark.parametrize("flag", ["--data-path", "--eval-data-path"])
def test_a_url_given_as_a_path_keeps_its_secrets(glm, tmp_path, flag):
    printed = glm(tmp_path / "run", flag, "https://user:SECRET@127.0.0.1/rows.jsonl?jwt=SECRET", status=2)
    assert "--data-url" in printed and "SECRET" not in printed + (tmp_path / "run/train.log").read_text()


def test_the_report_and_the_record_hide_a_fetched_urls_query(glm, tmp_path, monkeypatch):
    monkeypatch.setattr("tunebook.cli.staging.fetch", lambda url: glm.data.parent)
    printed = glm(tmp_path / "run", "--data-url", "http://127.0.0.1/data/?auth=SECRET", "--train-iters", 1)
    assert "http://127.0.0.1/data/?***" in (tmp_path / "run/report.html").read_text()
    assert not any(b"SECRET" in content for content in [printed.encode(), *contents(tmp_path / "run").values()])
