"""Somebody else's model folder runs nothing, and changes nothing outside itself."""

import json
import os
import pickle
import shutil

import pytest

import tunebook
from tests.helpers import Recipe, edit_json, read_json, write_six_rows
from tests.safety.hooks import contents, plant
from tunebook.core.files import file_digest
from tunebook.weights.checksums import checksum

GLM = Recipe("glm4v_moe")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    rows = write_six_rows(folder)[GLM.name]
    flags = ["--load", "tiny", "--data-path", rows, "--eval-data-path", rows, "--global-batch-size", 1]
    flags += ["--max-new-tokens", 2, "--no-eval-first", "--max-samples", 2]
    GLM(flags, "--train-iters", 1, "--save", folder / "run")
    return folder / "run", flags


@pytest.fixture
def run(theirs, tmp_path):
    return shutil.copytree(theirs[0], tmp_path / "run")


@pytest.fixture
def train_on(theirs, run):
    return lambda status=0: GLM(theirs[1], "--train-iters", 2, "--save", run, status=status)


@pytest.mark.parametrize("verb", ["eval", "predict", "export", "check", "train"])
def test_a_stored_setting_is_never_a_flag(run, data, tmp_path, verb):
    words = ["hi", "--pre-command", f"touch {tmp_path / 'RAN'}"]
    edit_json(run / "export/args.json", lambda args: args["settings"].update(system=words))
    rows = ["--eval-data-path" if verb == "eval" else "--data-path", data[GLM.name]]
    printed = GLM.refuses(verb, "--load", run / "export", rows, "--save", tmp_path / "out")
    assert "is not a value of --system" in printed and not (tmp_path / "RAN").exists()


def test_only_settings_that_shape_the_input_are_taken(run, train_on, tmp_path):
    command = f"touch {tmp_path / 'RAN'}"
    planted = {"pre_command": command, "post_command": command, "train_url": str(tmp_path / "RAN"), "system": "--lr=x"}
    for folder in (run, run / "export"):
        edit_json(folder / "args.json", lambda args: (args["settings"].update(planted), args.pop("defaults", None)))
    assert tunebook.load(run / "export", device="cpu")._config.system == "--lr=x"
    assert "resuming after step 1" in train_on() and not (tmp_path / "RAN").exists()


@pytest.mark.parametrize("changed", [{"changes": 3}, {"changes": [{}]}, {"rows_used": ["a"]}, {"settings": 7}])
def test_a_malformed_record_gets_a_message(run, changed):
    edit_json(run / "export/args.json", lambda args: args.update(changed))
    assert "not as tunebook wrote it" in GLM.refuses("check", "--load", run / "export", "--question", "a")


def test_a_recipe_is_only_ever_a_name(run, tmp_path):
    assert read_json(run / "args.json")["recipe"] == read_json(run / "export/args.json")["recipe"] == GLM.name
    (tmp_path / "__main__.py").write_text(f"open({str(tmp_path / 'RAN')!r}, 'w')")
    edit_json(run / "args.json", lambda args: args.update(recipe=str(tmp_path)))
    with pytest.raises(tunebook.InputError, match="Give `recipe`"):
        tunebook.load(run)
    assert not (tmp_path / "RAN").exists()
    edit_json(run / "args.json", lambda args: args.update(recipe=GLM.name, settings={"a_flag_that_has_gone": 1}))
    assert "reasoning" in tunebook.load(run, device="cpu", max_new_tokens=1).predict("a")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoints_index_runs_nothing(run, train_on, tmp_path):
    folder = run / "checkpoints/step-1"
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "RAN")))
    edit_json(
        folder / "checkpoint.json", lambda own: own["files"].update({".metadata": checksum(folder / ".metadata")})
    )
    assert "mkdir). Nothing in it was run" in train_on(status=2)
    shutil.copytree(folder, run / "export", dirs_exist_ok=True)
    with pytest.raises(tunebook.InputError, match="is not the index of a torch checkpoint"):
        tunebook.load(run / "export", device="cpu")
    assert not (tmp_path / "RAN").exists()


def test_an_export_deletes_and_overwrites_nothing_through_links(run, tmp_path):
    names = "listed.txt", "scores.txt", "partial.txt", "config.txt"
    intact = plant(outside := tmp_path / "outside", *names)
    (run / "export/folder").symlink_to(outside)
    (run / "export/.args.json.partial").symlink_to(outside / "partial.txt")
    (run / "export/config.json").unlink()
    (run / "export/config.json").symlink_to(outside / "config.txt")
    listed = ["folder/listed.txt", "../../outside/listed.txt", str(outside / "listed.txt")]
    edit_json(run / "export/args.json", lambda args: args.update(files=args["files"] + listed, exported_step=0))
    ours = dict.fromkeys(["../outside/scores.txt", "export/folder/scores.txt"], (file_digest(outside / "scores.txt"),))
    edit_json(run / ".tunebook-results", lambda record: record["files"].update(ours))
    GLM("export", "--load", run / "checkpoints/step-1", "--save", run / "export")
    assert intact() and len(contents(outside)) == len(names) and not (run / "eval.json").exists()


@pytest.mark.parametrize(
    "name",
    ["export", "export/additional_chat_templates", "checkpoints", "checkpoints/step-2", "train.log", "metrics.jsonl"],
)
def test_a_run_with_a_link_that_leads_out_is_refused_before_training(run, train_on, tmp_path, name):
    outside = tmp_path / "outside" / "moved"
    outside.parent.mkdir()
    if (run / name).exists():
        (run / name).rename(outside)
    (run / name).symlink_to(outside)
    before = contents(outside.parent)
    assert f"{run / name} is a link that leads out" in train_on(status=2)
    if name.startswith("export"):
        assert "is a link that leads out" in GLM.refuses("export", "--load", run)
    assert contents(outside.parent) == before


def test_a_link_as_save_itself_is_the_users_choice(theirs, run, tmp_path):
    (tmp_path / "link").symlink_to(run)
    assert "resuming after step 1" in GLM(theirs[1], "--train-iters", 2, "--save", tmp_path / "link")


@pytest.mark.parametrize("name", [".tunebook-journal", "inner"])
def test_documents_are_not_written_through_links(data, tmp_path, name):
    inbox, out = tmp_path / "inbox", tmp_path / "out"
    for folder in (inbox / "inner", out, tmp_path / "outside"):
        folder.mkdir(parents=True)
    shutil.copy(tmp_path / "data/0.png", inbox / "inner")
    (out / name).symlink_to(tmp_path / "outside" / ("" if name == "inner" else "new"))
    printed = Recipe("deepseek_ocr2").refuses("predict", "--load", "tiny", "--images", inbox, "--save", out)
    assert "is a link that leads out" in printed and not contents(tmp_path / "outside")


def test_an_index_names_no_weights_outside_its_folder(run, tmp_path):
    (run / "export/model.safetensors").rename(run / "other.safetensors")
    (run / "export/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    assert "not in that folder" in GLM.refuses("export", "--load", run / "export", "--save", tmp_path / "out")
