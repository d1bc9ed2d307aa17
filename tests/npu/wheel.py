"""The vendor's own word on its operators, read from the torch-npu wheel. The wheel is never installed."""

import ast
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import yaml

from tunebook.cache import write_once

# What scripts/venv.sh installs, and the newest.
VERSIONS = ("2.12.0.post3", "2.14.0")
DOWNLOADS = Path(__file__).parents[2] / ".nox/torch-npu"
MOCKED = ("", ".utils", ".utils._error_code", ".npu", ".npu.utils", ".npu._backends")
HOST = {"get_soc_version": lambda: 220, "get_cann_version": lambda: "9.1.0"}  # an Ascend 910B


@cache
def archive(version):
    def download(folder):
        target = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", *target, f"torch-npu=={version}", "-d", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    write_once(DOWNLOADS / version, download)
    return zipfile.ZipFile(next((DOWNLOADS / version).glob("*.whl")))


@cache
def schemas(version):
    text = archive(version).read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")
    declared = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["custom"]
    return {entry["func"].partition("(")[0]: entry["func"] for entry in declared}


@cache
def meta_functions(version):
    found = {}

    def collect(_library, name, *_):
        return lambda function: found.setdefault(name, function)

    modules = {f"torch_npu{name}": mock.MagicMock(ops_error=str, **HOST) for name in MOCKED}
    code = archive(version).read("torch_npu/op_plugin/meta/_meta_registrations.py")
    sys.modules.update(modules)
    try:
        with (
            mock.patch.multiple(torch.library, impl=collect, Library=mock.MagicMock()),
            mock.patch.object(torch.ops, "npu", mock.MagicMock()),
            mock.patch("torch.fx.node.has_side_effect"),
        ):
            exec(compile(code, "_meta_registrations.py", "exec"), {"__name__": "meta_registrations"})
    finally:
        for name in modules:
            del sys.modules[name]
    return found


def parameters(version, file, *path):
    """The parameter names of a function, or of a method given after its class."""
    node = ast.parse(archive(version).read(f"torch_npu/{file}"))
    for name in path:
        (node,) = (child for child in node.body if getattr(child, "name", None) == name)
    return {argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)}
