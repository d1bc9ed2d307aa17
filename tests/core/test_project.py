"""The rules of the layout, and the first-use install."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.helpers import ROOT

PIP_SAYS = """Collecting six
  Downloading six-1.17.0-py2.py3-none-any.whl (11 kB)
Downloading torch-2.14.1-cp311-cp311-manylinux_2_28_x86_64.whl (554.6 MB)
Installing collected packages: six, torch
"""


def test_core_names_no_model_and_recipes_import_no_other_recipe():
    for path in ROOT.glob("core/**/*.py"):
        assert not re.search(r"glm|deepseek|luke|dinov2|\bvit\b", path.read_text(), re.IGNORECASE), path
    for path in ROOT.glob("recipes/*/*.py"):
        assert not re.search(r"tunebook\.recipes|from \.\.", path.read_text()), path


def test_all_recipes_start_the_same_way():
    assert len({path.read_text() for path in ROOT.glob("recipes/*/run.sh")}) == 1


@pytest.fixture
def checkout(tmp_path):
    """The scripts, with a `python3` that makes an empty environment whose pip records its calls."""
    shutil.copytree(ROOT / "constraints", tmp_path / "constraints")
    scripts = ("scripts/venv.sh", "core/hardware/ascend.sh", "tests/run.sh", "recipes/glm4v_moe/run.sh")
    for name in (*scripts, "pyproject.toml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    python = tmp_path / "bin/python3"
    python.parent.mkdir()
    python.write_text(
        "#!/bin/bash\n"
        'case "$1 $2" in\n'
        '  "-Pc "*) exit 1 ;;\n'
        '  "-m venv") mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/pip" ;;\n'
        '  "-u -m") echo "PIP ${*: -1} OF $*" >> "$CALLS"; cat "$CALLS.said"\n'
        '    touch "$(dirname "$0")/left-by-$PIP_STATUS"; exit "$PIP_STATUS" ;;\n'
        '  "-P -m" | "-m nox") echo "RAN $*"; env ;;\n'
        "esac\n"
    )
    python.chmod(0o755)
    (tmp_path / "calls.said").write_text(PIP_SAYS)

    def run(script, pip_status=0, **more):
        variables = (
            os.environ
            | more
            | {
                "ASCEND_HOME_PATH": "",
                "PATH": f"{python.parent}:{os.environ['PATH']}",
                "PYTHON": "",
                "CALLS": str(calls := tmp_path / "calls"),
                "PIP_STATUS": str(pip_status),
            }
        )
        calls.write_text("")
        done = subprocess.run(["bash", tmp_path / script], env=variables, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr + calls.read_text()

    return run


def test_the_two_commands_share_one_environment_and_recover(checkout, tmp_path):
    printed = checkout("recipes/glm4v_moe/run.sh", pip_status=130)
    assert "installing tunebook" in printed and "RAN" not in printed
    printed = checkout("recipes/glm4v_moe/run.sh")
    assert "did not finish" in printed and "RAN -P -m tunebook" in printed
    assert not (tmp_path / ".venv/bin/left-by-130").exists()

    printed = checkout("tests/run.sh")
    assert f"PIP {tmp_path}[dev]" in printed and "creating" not in printed and "RAN -m nox" in printed
    assert "PIP /" not in checkout("recipes/glm4v_moe/run.sh") + checkout("tests/run.sh")
    (tmp_path / "pyproject.toml").write_text("changed")
    assert "PIP /" in checkout("recipes/glm4v_moe/run.sh")


def test_the_install_is_of_the_tested_versions_and_quiet(checkout, tmp_path):
    printed = checkout("recipes/glm4v_moe/run.sh")
    assert all(f"--constraint={tmp_path}/constraints/{name}.txt" in printed for name in ("libraries", "torch"))
    assert "downloading torch (554.6 MB)\ntunebook: unpacking 2 packages" in printed and "six" not in printed
    assert (tmp_path / ".venv/install.log").read_text() == PIP_SAYS
    assert "/constraints/" not in (printed := checkout("recipes/glm4v_moe/run.sh", TUNEBOOK_CONSTRAINTS="none"))
    assert "PIP /" in printed


def test_the_pins_lie_within_the_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    ranges = {each.name: each.specifier for each in wanted} | {"tokenizers": SpecifierSet()}
    pins = [line.split("==") for path in ROOT.glob("constraints/*") for line in path.read_text().splitlines()[1:]]
    assert pins and all(ranges[name].contains(version.removesuffix(".*")) for name, version in pins)


@pytest.mark.skipif(os.path.exists("/usr/local/Ascend"), reason="run.sh would find the real CANN")  # noqa: PTH110
def test_an_ascend_host_gets_a_matching_torch(checkout, tmp_path):
    (tmp_path / "set_env.sh").write_text('export LIBS="/cann:$NEVER_SET" GOT="$#" ASCEND_HOME_PATH=/cann; false')
    host = {"CANN_DIR": str(tmp_path), "TORCH_CPU_INDEX": "file:///mirror"}
    checkout("recipes/glm4v_moe/run.sh")
    assert "was made without CANN" in checkout("recipes/glm4v_moe/run.sh", **host)
    shutil.rmtree(tmp_path / ".venv")
    printed = checkout("recipes/glm4v_moe/run.sh", pip_status=1, **host)
    assert "error:" in printed and "Set TORCH_CPU_INDEX" in printed and "Collecting six" in printed

    printed = checkout("recipes/glm4v_moe/run.sh", **host)
    assert "ascend.txt --no-deps --index-url file:///mirror torch torchvision\n" in printed
    assert f"ascend.txt --editable {tmp_path}[npu]" in printed and "torch.txt" not in printed
    assert "installing" not in checkout("recipes/glm4v_moe/run.sh", **host)


def test_a_copy_inside_recipes_is_found_by_the_command_and_by_nox(tmp_path):
    for name in ("core", "recipes", "src"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    shutil.copy(ROOT / "noxfile.py", tmp_path)
    copy = shutil.copytree(tmp_path / "recipes/luke_squad", tmp_path / "recipes/mine")
    (copy / "config.py").write_text((copy / "config.py").read_text().replace("n_best", "my_best"))
    (tmp_path / "tests/mine").mkdir(parents=True)

    def output(*command):
        variables = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path / "src")}
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True).stdout

    assert "--my-best" in output("bash", copy / "run.sh", "--help")
    assert "--my-best" in output(sys.executable, "-m", "tunebook", "mine", "--help")
    assert "* mine" in output(sys.executable, "-m", "nox", "--list")
