"""The public surface is what the layers declare, what the docs list, and all that the recipes use."""

import ast
import importlib
import re
import subprocess
import sys

from tests.helpers import ROOT

INITS = [path for path in ROOT.glob("src/tunebook/*/__init__.py") if "__all__" in path.read_text()]
PACKAGES = ["tunebook", *(f"tunebook.{path.parent.name}" for path in INITS)]


def declared():
    return {package: set(importlib.import_module(package).__all__) for package in PACKAGES}


def test_the_docs_list_exactly_the_declared_names():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Public names")[2].partition("\n## ")[0]
    listed = {}
    for package, names in re.findall(r"^\| `(tunebook[.\w]*)` \|.*\| (.*) \|$", section, re.MULTILINE):
        listed.setdefault(package, set()).update(re.findall(r"`(\w+)`", names))
    assert listed == declared()


def test_every_declared_name_exists():
    for package in PACKAGES:
        names = {}
        exec(f"from {package} import *", names)
        assert names.keys() > declared()[package]


def test_recipes_import_only_declared_names():
    public = declared()
    for path in ROOT.glob("recipes/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tunebook"):
                assert {alias.name for alias in node.names} <= public.get(node.module, set()), (path, node.module)
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("tunebook") for alias in node.names), path


def test_the_front_door_is_lazy_and_the_small_recipes_load_no_engine():
    code = """
import sys, tunebook.core, tunebook.cli, tunebook.data, tunebook.evaluation.diff, tunebook.hardware, tunebook.sources
assert "torch" not in sys.modules and tunebook.hardware.ranks.world_size() == 1
from tunebook import resolve_device, resolve_dtype, initialise_parameters, patch_conv3d, save_model
assert str(resolve_dtype(None, resolve_device("cpu"))) == "torch.float32"
import tunebook.recipes.luke_squad.trainer, tunebook.recipes.vision_petl.trainer
assert "tunebook.vlm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
