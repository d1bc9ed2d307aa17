"""Ways to run a recipe, and to read what it wrote."""

import contextlib
import io
import json
import multiprocessing.forkserver
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tunebook.cli.finding import find_recipe, import_recipe
from tunebook.hardware import ranks

ROOT = Path(__file__).parent.parent


def command_line(arguments, has_overlap_flag=True):
    """Flattens lists, and keeps the run on the CPU with no loader workers unless the arguments say otherwise."""
    flat = [str(part) for item in arguments for part in (item if isinstance(item, list) else [item])]
    flat = _last_paths_only(flat)
    verb = flat[:1] if flat and not flat[0].startswith("-") else []
    paths = [flat[flat.index(flag) + 1] for flag in ("--data-path", "--eval-data-path") if flag in flat[:-1]]
    # Many tests score a run on its own training file, to spare writing a second one.
    overlap = ["--allow-overlap"] * (has_overlap_flag and len(paths) == 2 and paths[0] == paths[1] and verb != ["eval"])
    return [*verb, "--device", "cpu", "--num-workers", "0", *overlap, *flat[len(verb) :]]


def _last_paths_only(words):
    """Lets a test override a job's data as it overrides any other flag. The command line itself would join them."""
    for flag in ("--data-path", "--eval-data-path"):
        while words.count(flag) > 1:
            start = words.index(flag)
            end = next(number for number in range(start + 1, len(words)) if words[number].startswith("--"))
            words = words[:start] + words[end:]
    return words


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Recipe:
    """By its name, or by the folder of a copy."""

    def __init__(self, name):
        self.name = name
        self.script = ROOT / "recipes" / name / "run.sh"

    def __call__(self, *arguments, status=0):
        """Runs in this process and returns what it printed."""
        main = import_recipe(find_recipe(self.name)).main
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            ended = main(command_line(arguments))
        assert ended in (status if isinstance(status, tuple) else [status]), printed.getvalue()
        assert "Traceback" not in printed.getvalue(), printed.getvalue()
        return printed.getvalue()

    def refuses(self, *arguments):
        return self(*arguments, status=2)

    def may_cut_off(self, *arguments):
        """For `predict` with an untrained model, which never stops: OCR then writes its pages, and ends with 2."""
        printed = self(*arguments, status=(0, 2))
        assert all("were cut off" in line for line in printed.splitlines() if line.startswith("error:")), printed
        assert "left out" not in printed.partition("error:")[2], printed
        return printed

    def fork(self, target, *arguments):
        """Calls `target` in a new process, from a server that has the imports behind it, which take seconds."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.imports", "tests.helpers"])
        process = context.Process(target=target, args=arguments)
        with contextlib.chdir(ROOT):  # The server finds `tests` only there.
            multiprocessing.forkserver.ensure_running()
        process.start()
        return process

    def start_ranks(self, count, command_lines, log, around=contextlib.nullcontext):
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
        job |= {"LOCAL_WORLD_SIZE": str(count), **os.environ}
        lines = [*map(command_line, command_lines)]
        variables = [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        return [self.fork(run_rank, self.name, lines, each, str(log), around) for each in variables]

    def on_ranks(self, count, *command_lines, around=contextlib.nullcontext, status=0):
        """Runs each list of arguments in turn on `count` gloo ranks, each inside `around()`. Returns the output."""
        with tempfile.NamedTemporaryFile("r") as log:
            processes = self.start_ranks(count, command_lines, log.name, around)
            for process in processes:
                process.join(900)
                process.kill()
            printed = log.read()
        assert [process.exitcode for process in processes] == [status] * count, printed[-9000:]
        return printed

    def start(self, *arguments, script=None, cwd=None, **variables):
        """Starts run.sh, with these environment variables."""
        environment = os.environ | {"PYTHON": sys.executable} | {name: str(value) for name, value in variables.items()}
        command = ["bash", script or self.script, *command_line(arguments)]
        return subprocess.Popen(
            command, env=environment, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def shell(self, *arguments, status=0, timeout=600, **options):
        return finish(self.start(*arguments, **options), status, timeout)


def run_rank(name, command_lines, variables, log, around):
    os.environ.update(variables)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    torch.set_num_threads(1)
    ranks.start_process_group(torch.device("cpu"))
    with around():
        for argv in command_lines:
            if status := import_recipe(find_recipe(name)).main(argv):
                sys.exit(status)
    torch.distributed.destroy_process_group()


def torchrun(count, module, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", module, *map(str, arguments)]
    done = subprocess.run(launcher, cwd=ROOT, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def finish(process, status=0, timeout=600):
    try:
        printed = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == status, printed
    assert "Traceback" not in printed, printed
    return printed


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def edit_json(path, change):
    content = read_json(path)
    change(content)
    path.write_text(json.dumps(content))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def steps(run, key="loss"):
    """One value per training step. Also checks that each step has exactly one line."""
    lines = [line for line in read_lines(run / "metrics.jsonl") if "loss" in line]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line[key] for line in lines]


def assert_same_training(run, other, tolerance=1e-4):
    assert len(steps(run)) > 1
    assert steps(run) == pytest.approx(steps(other), abs=tolerance)
    assert steps(run, "grad_norm") == pytest.approx(steps(other, "grad_norm"), rel=10 * tolerance, abs=tolerance)


def assert_same_gradients(model, reference):
    """A weight that the reference did not reach may have a gradient of zero."""
    assert any(weight.grad is not None and weight.grad.any() for weight in reference.parameters())
    for name, weight in reference.named_parameters():
        found, expected = (
            torch.zeros_like(w) if w.grad is None else w.grad for w in (model.get_parameter(name), weight)
        )
        torch.testing.assert_close({name: found.cpu()}, {name: expected.cpu()}, atol=1e-5, rtol=0)


def figures(folder, *, intervals=True):
    """eval.json as a flat dict, which `pytest.approx` takes."""
    scores = read_json(folder / "eval.json")
    ends = {f"{name} {n}": end for name, both in scores.pop("intervals").items() for n, end in enumerate(both)}
    return scores | (ends if intervals else {})


def predictions(folder):
    return [row["prediction"] for row in read_lines(folder / "predictions.jsonl")]


def tensors(folder):
    found = {
        name: value for file in sorted(Path(folder).glob("*.safetensors")) for name, value in load_file(file).items()
    }
    assert found, f"no weights in {folder}"
    return found


def changed_tensors(before, after):
    """The names whose bits differ between two folders that hold the same names."""
    old, new = tensors(before), tensors(after)
    assert {name: (value.shape, value.dtype) for name, value in old.items()} == {
        name: (value.shape, value.dtype) for name, value in new.items()
    }
    return {name for name in old if not torch.equal(old[name], new[name])}


def noise(path, width, height, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)).save(path)
    return path


def write_six_rows(folder):
    """A data file for each recipe. Row n names the picture n.png."""
    pictures = [noise(folder / f"{n}.png", 60 + 20 * n, 70, n).name for n in range(6)]
    rows = {
        "glm4v_moe": lambda n: {"query": "<image>Which?", "response": "word " * n + "end", "images": [pictures[n]]},
        "deepseek_ocr2": lambda n: {"image": pictures[n], "text": f"page {n}"},
        "luke_squad": lambda n: {
            "question": "Where did the ship start?",
            "context": "Oslo is where it started" + ", not Lisbon" * n,
            "answers": {"text": ["Oslo"], "answer_start": [0]},
        },
        "vision_petl": lambda n: {"image": pictures[n], "label": "ab"[n % 2]},
    }
    return {name: write_lines(folder / f"{name}.jsonl", map(row, range(6))) for name, row in rows.items()}
