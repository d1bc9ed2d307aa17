"""The core on its own, what a setting declares, and the order of a run's calls."""

import dataclasses
import re
import shutil
import subprocess
import sys
from typing import Annotated

import pytest

from tests.helpers import ROOT, Recipe, changed_tensors, command_line, read_lines, write_six_rows
from tunebook import Affects, RunConfig, UsedBy
from tunebook.cli.finding import import_recipe
from tunebook.recipes.glm4v_moe import trainer
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny
from tunebook.training import Run
from tunebook.vlm import Preference

ONLY_THE_CORE = """
import sys
assert {name for name in sys.modules if name.startswith("tunebook.")} == {
    name for name in sys.modules if name.startswith("tunebook.core")
}
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_six_rows(tmp_path_factory.mktemp("data"))


def test_the_cores_readme_trains_and_saves_with_nothing_else(tmp_path):
    write_tiny(base := tmp_path / "runs/glm4v_moe-demo/export")
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/notes.txt").write_text("mine")
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "core/README.md").read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", code + ONLY_THE_CORE], cwd=tmp_path, check=True)
    changed = changed_tensors(base, tmp_path / "tuned")
    assert "lm_head.weight" in changed and not any("visual" in name for name in changed)
    assert (tmp_path / "tuned/notes.txt").read_text() == "mine"


def test_a_setting_keeps_its_effects_when_a_recipe_gives_it_another_default():
    @dataclasses.dataclass(frozen=True)
    class Own(RunConfig):
        lr: float = 1.0
        style: Annotated[str, Affects.INPUT] = "a"
        jitter: Annotated[float, UsedBy("train"), Affects.INPUT] = 0.0

    assert Own.affecting(Affects.INHERITED) == ["style", "jitter"] and "lr" in Own.affecting(Affects.WEIGHTS)
    assert "style" in Own.scoring() and "jitter" not in Own.scoring()
    assert Own().deciding_outputs("predict") != Own(style="b").deciding_outputs("predict")
    assert Own().deciding_outputs("predict") == Own(lr=2.0, jitter=1.0).deciding_outputs("predict")


@pytest.mark.parametrize(
    ("after", "call", "message"),
    [
        ("start", lambda run: Preference(None, run, None, None, Config()), "`Preference` must come before `run.start`"),
        ("start", lambda run: run.start(None, {}), "a run starts once"),
        ("start", lambda run: run.prepare_export(), "after the last step"),
        ("start", lambda run: run.finish(None), "call `run.prepare_export`"),
        ("describe", lambda run: run.save_if_due(1), "call `run.start` first"),
    ],
)
def test_calls_in_a_wrong_order_raise(data, tmp_path, monkeypatch, after, call, message):
    plain = getattr(Run, after)
    monkeypatch.setattr(Run, after, lambda run, *given, **options: [plain(run, *given, **options), call(run)])
    with pytest.raises(RuntimeError, match=message):
        trainer.train(Config(load="tiny", data_path=data["glm4v_moe"], device="cpu", save=tmp_path / "run"))


def test_a_copy_trains_with_its_own_code_and_needs_no_demo(data, tmp_path, capsys):
    copy = shutil.copytree(Recipe("glm4v_moe").script.parent, tmp_path / "mine")
    (copy / "configs/demo.yaml").unlink()
    (copy / "loss.py").write_text((copy / "loss.py").read_text().replace("    return loss\n", "    return 0 * loss\n"))
    main, flags = import_recipe(copy).main, ["--load", "tiny", "--data-path", data["glm4v_moe"], "--train-iters", 2]
    assert main(command_line([flags, "--save", tmp_path / "run"])) == 0
    assert [line["loss"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [0, 0]
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step ")]
    assert lines and all(len(line) <= 120 and " loss 0 " in line and " eta " in line for line in lines)
    assert main(command_line([])) == 2 and "give --load and --data-path" in capsys.readouterr().err
