"""The names and flags of the last release are still there, and the files that each release read still load."""

import importlib
import inspect
import itertools
import json
import os
import re
import subprocess
import sys

import pyarrow.parquet
import pytest

from tests.helpers import ROOT

RECIPES = ("glm4v_moe", "deepseek_ocr2", "luke_squad", "vision_petl")
GONE = ("began_in_first_release", "check_data", "text_field", "Records")
# The changelog has a step for each of these.
CHANGED_DEFAULTS = {
    "vision_petl": {"whole_image", "mirror"},
    "glm4v_moe": {"thinking", "cache_vision", "eval_batch_size"},
    "deepseek_ocr2": {"cache_vision", "eval_batch_size"},
    "luke_squad": {"max_question_length", "max_answer_length"},
}
GONE_MEMBERS = ("Run.evaluation_due", "Run.log_evaluation", "Run.choose_weights", "npu_operators.experts")
GONE_ARGUMENTS = {"choose_validation": "grouped", "generate_and_score": "score_filter", "Batch": "ends_epoch"}


def released_names(release):
    """What its table of public names lists, without those that the changelog says have gone."""
    table = (release / "docs/architecture.md").read_text().partition("## Public names")[2].partition("```")[0]
    rows = re.findall(r"^\| `(core[.\w]*)` \|.*\| (.*) \|$", table, re.MULTILINE)
    names = {(f"tunebook.{package}", name) for package, listed in rows for name in re.findall(r"`(\w+)`", listed)}
    assert all(f"`{name}`" in (ROOT / "CHANGELOG.md").read_text() for name in GONE)
    return sorted((package, name) for package, name in names if name not in GONE)


def upgraded(path):
    """As by the changelog's line."""
    return path.replace("tunebook.core", "tunebook")


def signatures(names, with_imports=False):
    """For each function, class and public method: its parameters, each with its kind and whether it is required."""
    found = {}
    for module, name in names:
        value = getattr(__import__(module, fromlist=[name]), name)
        members = {name: value}
        if inspect.isclass(value) or inspect.ismodule(value):
            members |= {f"{name}.{key}": item for key, item in inspect.getmembers(value) if not key.startswith("_")}
        home = value.__name__ if inspect.ismodule(value) and not with_imports else "tunebook"
        for key, member in members.items():
            if str(getattr(member, "__module__", "")).startswith(home) and not inspect.ismodule(member):
                takes_arguments = inspect.isroutine(member) or inspect.isclass(member)
                is_error = inspect.isclass(member) and issubclass(member, Exception)
                parameters = inspect.signature(member).parameters.values() if takes_arguments and not is_error else []
                found[f"{module}.{key}"] = [
                    [each.name, each.kind.name, each.default is each.empty and "VAR" not in each.kind.name]
                    for each in parameters
                ]
    return found


def ask_release(release, code):
    variables = os.environ | {"PYTHONPATH": str(release / "src")}
    done = subprocess.run([sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def test_every_released_name_takes_the_arguments_that_it_took(last_release):
    names = released_names(last_release)
    assert len(names) > 150
    code = f"import inspect, json\n{inspect.getsource(signatures)}\nprint(json.dumps(signatures({names})))"
    before = ask_release(last_release, code)
    now = signatures([(upgraded(module), name) for module, name in names], with_imports=True)
    for name, old in before.items():
        if name.endswith(GONE_MEMBERS):
            continue
        old, new = [each for each in old if each[0] != GONE_ARGUMENTS.get(name.rpartition(".")[2])], now[upgraded(name)]
        positional = [[each[0] for each in version if each[1] != "KEYWORD_ONLY"] for version in (old, new)]
        assert positional[1][: len(positional[0])] == positional[0], name
        assert {each[0] for each in old} <= {each[0] for each in new}, name
        assert {each[0] for each in new if each[2]} <= {each[0] for each in old if each[2]}, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_released_setting_is_there_with_its_default(last_release, recipe):
    module = f"tunebook.recipes.{recipe}.config"
    code = f"import dataclasses, json, {module} as m; print(json.dumps(dataclasses.asdict(m.Config())))"
    before, config = ask_release(last_release, code), importlib.import_module(module).Config()
    now = json.loads(json.dumps({name: getattr(config, name) for name in before}, default=vars))
    assert {name for name in before if now[name] != before[name]} == CHANGED_DEFAULTS.get(recipe, set())


def read_files(paths):
    from pathlib import Path

    from tunebook.data.rows import open_rows

    opened = [open_rows(Path(path), ["text"]) for path in paths]
    return [[rows.fingerprint, *([rows.where(n), rows[n]] for n in range(len(rows)))] for rows in opened]


def test_files_give_the_rows_and_fingerprints_that_they_gave(release, tmp_path):
    rows = [{"Text": "café 日本", "n": "1"}, {"Text": "two\nlines", "n": "2"}]
    texts = {
        "jsonl": "\n" + "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in rows),
        "json": json.dumps(rows, ensure_ascii=False, indent=1),
        "csv": 'A title\nText;n\ncafé 日本;1\n"two\nlines";2',
    }
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
    for number, (suffix, encoding, ending) in enumerate(itertools.product(texts, encodings, ["\n", "\r\n", "\r"])):
        (tmp_path / f"{number}.{suffix}").write_text(texts[suffix], encoding, newline=ending)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    paths = sorted(map(str, tmp_path.iterdir()))
    released = inspect.getsource(read_files).replace("tunebook.data", "tunebook.core.data")
    code = f"import json\n{released}\nprint(json.dumps(read_files({paths})))"
    assert read_files(paths) == ask_release(release, code)
