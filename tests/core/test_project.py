"""The rules of the layout, and the first-use install."""

import graphlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.helpers import ROOT, Recipe
from tunebook.cli import private_names

PIP_SAYS = """Collecting six
  Downloading six-1.17.0-py2.py3-none-any.whl (11 kB)
Downloading torch-2.14.1-cp311-cp311-manylinux_2_28_x86_64.whl (554.6 MB)
Installing collected packages: six, torch
"""


def test_shared_code_names_no_model_and_recipes_import_no_other_recipe():
    shared = [*ROOT.glob("core/*.py"), *ROOT.glob("src/**/*.py")]
    assert len(shared) > 150
    for path in shared:
        assert not re.search(r"glm|deepseek|luke|dinov2|\bvit\b", path.read_text(), re.IGNORECASE), path
    for path in ROOT.glob("recipes/*/**/*.py"):
        out_of_the_recipe = "from " + "." * len(path.relative_to(ROOT / "recipes").parts)
        assert "tunebook.recipes" not in path.read_text() and out_of_the_recipe not in path.read_text(), path


def test_the_core_is_flat_and_thin_and_recipes_have_the_same_top_level():
    assert not [*ROOT.glob("core/*/*.py")]
    assert sum(path.read_text().count("\n") for path in ROOT.glob("core/*.py")) < 1800
    usual = {"__init__", "__main__", "config", "trainer", "loss", "freeze", "data", "evaluate", "export", "predictor"}
    for recipe in ("glm4v_moe", "deepseek_ocr2", "any_vlm", "luke_squad", "vision_petl"):
        own = {path.stem for path in ROOT.glob(f"recipes/{recipe}/*.py")} - {"classifier", "grpo"}
        assert own == usual - ({"loss"} if recipe == "any_vlm" else set())


def test_the_template_stays_small():
    files = [*ROOT.glob("recipes/any_vlm/**/*.py")]
    assert len(files) <= 10 and sum(path.read_text().count("\n") for path in files) <= 600


def test_no_modules_import_each_other():
    graph = grimp.build_graph("tunebook", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 300


def test_every_private_name_of_a_library_is_listed():
    text = "".join(path.read_text() for folder in ("core", "recipes", "src") for path in ROOT.glob(f"{folder}/**/*.py"))
    ours = re.findall(r"(?:self\.|def )(_\w+)", text)
    used = set(re.findall(r"(?<!self)\.(_[a-zA-Z]\w*)", text)) - {*ours, "_exit", "_current_frames", "_getframe"}
    checked = " ".join([*chain(*private_names.IN_FILES.values()), *private_names.IN_FILES, *private_names.OPERATORS])
    checked += " ".join(private_names.ONEDNN_OPERATORS)
    # For torch before 2.14, which can no longer change; a logger's name; an annotation.
    settled = {
        "_set_pg_timeout",
        "_get_fsdp_state",
        "_fsdp_param_group",
        "_training_state",
        "_redistribute",
        "_Element",
    }
    assert {name for name in used - settled if name not in checked} == set()


@pytest.mark.parametrize("name", ["_keep_in_fp32_modules_strict", "_attn_implementation", "_apply_gate"])
def test_a_private_name_that_is_gone_stops_a_job_at_its_start(monkeypatch, tmp_path, name):
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path).replace(name.encode(), b"_renamed"))
    private_names.require_private_names.cache_clear()
    assert f"lack {name} in transformers/" in Recipe("luke_squad")("--save", tmp_path / "run", status=1)
    assert not (tmp_path / "run").exists()


def test_all_recipes_start_the_same_way():
    assert len({path.read_text() for path in ROOT.glob("recipes/*/run.sh")}) == 1


@pytest.fixture
def checkout(tmp_path):
    """The scripts, with a `python3` that makes an empty environment whose pip records its calls."""
    shutil.copytree(ROOT / "constraints", tmp_path / "constraints")
    scripts = ("scripts/venv.sh", "core/ascend.sh", "tests/run.sh", "recipes/glm4v_moe/run.sh")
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

    assert "--my-best" in output("bash", copy / "run.sh", "--help-all")
    assert "--my-best" in output(sys.executable, "-m", "tunebook", "mine", "--help-all")
    assert "* mine" in output(sys.executable, "-m", "nox", "--list")
