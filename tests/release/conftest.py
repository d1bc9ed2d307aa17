import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, command_line, finish, free_port, noise, write_six_rows

RELEASES = ("2d9574c", "874eb4b")
# Runs each [recipe, arguments] with the tunebook on PYTHONPATH, which must be the release's.
RUN_LINES = """
import importlib, json, os, sys, tunebook
assert tunebook.__file__.startswith(os.environ["PYTHONPATH"])
for recipe, arguments in json.loads(sys.argv[1]):
    assert importlib.import_module(f"tunebook.recipes.{recipe}.__main__").main(arguments) == 0, arguments
"""


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """Each released commit's files."""
    return unpack(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="session")
def last_release(tmp_path_factory):
    return unpack(RELEASES[-1], tmp_path_factory.mktemp("last-release"))


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}; try `git fetch --unshallow`")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def run_release(release):
    """Runs pairs of a recipe and its arguments with the release's own core."""

    def run(lines, ranks=1):
        flat = json.dumps([(recipe, command_line(arguments, has_overlap_flag=False)) for recipe, arguments in lines])
        shared = os.environ | {"PYTHONPATH": str(release / "src")}
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        places = [job | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)] if ranks > 1 else [{}]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": release}
        command = [sys.executable, "-c", RUN_LINES, flat]
        for process in [subprocess.Popen(command, env=shared | place, **options) for place in places]:
            finish(process)

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    files = write_six_rows(folder := tmp_path_factory.mktemp("data"))
    noise(folder / "3.png", 112, 70, 3)  # At 120 x 70, the release's OCR view was a pixel off DeepSeek's.
    return files
