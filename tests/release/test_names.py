"""Every name and flag that the release offered is still there, and takes the arguments that it took."""

import ast
import importlib
import inspect
import json
import os
import re
import subprocess
import sys

import pytest

RECIPES = ("glm4v_moe", "deepseek_ocr2", "luke_squad", "vision_petl")


def released_names(release):
    """What its recipes import from core, and what its table of public names lists."""
    names = {
        (node.module, alias.name)
        for path in release.glob("recipes/*/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tunebook.core")
        for alias in node.names
    }
    table = (release / "docs/architecture.md").read_text().partition("## Public names")[2].partition("```")[0]
    for row in re.findall(r"^\| (`.*?) \| (`.*?) \|", table, re.MULTILINE):
        modules, listed = (re.findall(r"`(.*?)`", cell) for cell in row)
        sources = {module: (release / "core" / f"{module.replace('.', '/')}.py").read_text() for module in modules}
        for name in listed:
            home = next(module for module in modules if re.search(rf"^(def|class) {name}\b", sources[module], re.M))
            names.add((f"tunebook.core.{home}", name))
    return sorted(names)


def signatures(names):
    """For each function, class and public method: its parameters, each with its kind and whether it is required."""
    found = {}
    for module, name in names:
        value = getattr(__import__(module, fromlist=[name]), name)
        members = {name: value}
        if inspect.isclass(value) or inspect.ismodule(value):
            members |= {f"{name}.{key}": item for key, item in inspect.getmembers(value) if not key.startswith("_")}
        for key, member in members.items():
            if getattr(member, "__module__", "").startswith("tunebook") and not inspect.ismodule(member):
                takes_arguments = inspect.isroutine(member) or inspect.isclass(member)
                is_error = inspect.isclass(member) and issubclass(member, Exception)
                parameters = inspect.signature(member).parameters.values() if takes_arguments and not is_error else []
                found[f"{module}.{key}"] = [
                    [each.name, each.kind.name, each.default is each.empty] for each in parameters
                ]
    return found


def ask_release(release, code):
    variables = os.environ | {"PYTHONPATH": str(release / "src")}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


def test_every_released_name_takes_the_arguments_that_it_took(release):
    names = released_names(release)
    assert len(names) > 138
    code = f"import inspect, json\n{inspect.getsource(signatures)}\nprint(json.dumps(signatures({names})))"
    before, now = ask_release(release, code), signatures(names)
    for name, old in before.items():
        new = now[name]
        positional = [[each[0] for each in version if each[1] != "KEYWORD_ONLY"] for version in (old, new)]
        assert positional[1][: len(positional[0])] == positional[0], name
        assert {each[0] for each in old} <= {each[0] for each in new}, name
        assert {each[0] for each in new if each[2]} <= {each[0] for each in old if each[2]}, name


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_released_setting_is_there_with_its_default(release, recipe):
    module = f"tunebook.recipes.{recipe}.config"
    code = f"import dataclasses, json, {module} as m; print(json.dumps(dataclasses.asdict(m.Config())))"
    before, config = ask_release(release, code), importlib.import_module(module).Config()
    assert json.loads(json.dumps({name: getattr(config, name) for name in before}, default=vars)) == before


@pytest.mark.parametrize("recipe", RECIPES)
def test_help_of_a_released_recipe_needs_no_torch(release, recipe):
    code = "import sys; from tunebook.core.cli.command import main; main(); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", code, release / "recipes" / recipe, "--help"]
    assert "--global-batch-size" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
