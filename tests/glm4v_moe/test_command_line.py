"""The behaviour that core gives every recipe, seen through this one."""

import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from torch.distributed.checkpoint import FileSystemWriter

from tests.helpers import (
    ROOT,
    assert_same_training,
    changed_tensors,
    finish,
    free_port,
    read_json,
    read_lines,
    steps,
    write_lines,
)


@pytest.fixture(scope="module")
def plain(glm, job, tmp_path_factory):
    run = tmp_path_factory.mktemp("plain")
    glm(job, "--save-interval", 2, "--save", run)
    return run


def test_help_does_not_import_torch():
    for recipe in ROOT.glob("recipes/*/__main__.py"):
        code = f"import sys; from tunebook.recipes.{recipe.parent.name}.__main__ import main; "
        code += "main(['--help']); sys.exit('torch' in sys.modules)"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
        assert done.returncode == 0 and "--global-batch-size" in done.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["--micro-batch-size", 3], "--global-batch-size 4 does not divide"),
        (["--epochs", 2], "not both"),
        (["--lr", "nan"], "--lr must be"),
        (["--device", "npu:99"], "npu:99 is not available"),
        (["--freeze-part", "nothing_like_it"], "matches no parameter"),
        (["--freeze-text-decoder"], "nothing to train"),
        (["--load", "./absent"], "no such file"),
        (["--load", "None"], "zai-org/GLM-4.5V"),
        (["--data-path", "absent.jsonl"], "absent.jsonl: no such file"),
        (["--attn-impl", "flash_attn"], "flash_attn needs"),
        (["--config", "absent"], "The presets are demo, flash, full, long, lora, qlora"),
    ],
)
def test_bad_flags(glm, job, tmp_path, flags, cause):
    assert cause in glm.refuses(job, "--save", tmp_path, flags)


def test_config_files(glm, base, chats, tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text(
        f"load: {base}\ndata-path: {chats}\nlr: 3e-4\nno-shuffle: yes\nepochs: 9\nseed: 5\nfreeze_part: [lm_head]"
    )
    glm("--config", path, "--train_iters", 1, "--seed=6", "--save", tmp_path / "run")
    settings = read_json(tmp_path / "run/args.json")["settings"]
    expected = {"lr": 3e-4, "shuffle": False, "epochs": None, "train_iters": 1, "seed": 6, "freeze_part": ["lm_head"]}
    assert {name: settings[name] for name in expected} == expected
    for text, cause in [
        ("leraning: 1", "unknown key leraning"),
        ("lr: fast", "fast"),
        ("lr: 1\nlr: 2", "twice"),
        ("[", "YAML"),
    ]:
        path.write_text(text)
        assert cause in glm.refuses("--config", path)


@pytest.mark.parametrize("preset", ["full", "lora"])
def test_presets_run_and_freeze_the_tower(glm, job, tmp_path, preset):
    glm("--config", preset, job, "--train-iters", 1, "--save", tmp_path)
    groups = read_json(tmp_path / "parameters.json")["groups"]
    assert {name for name in groups if groups[name]["trainable"]} == {"lora" if preset == "lora" else "text_decoder"}


def test_run_sh_launches_ranks(glm, job, plain, tmp_path):
    glm.shell(job, "--save", "run", "--report-to", "tensorboard", cwd=tmp_path, NPROC_PER_NODE=2, RANK=0)
    assert read_json(tmp_path / "run/args.json")["world_size"] == 2
    assert_same_training(tmp_path / "run", plain)


def test_a_bad_row_on_one_rank_ends_the_job_with_status_2(glm, job, chats, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    rows = read_lines(chats)[4:8]
    rows[1] = read_lines(chats)[0] | {"images": ["broken.png"]}
    data = write_lines(tmp_path / "rows.jsonl", rows)
    flags = [
        *job,
        "--load",
        "tiny",
        "--data-path",
        data,
        "--no-balance",
        "--num-workers",
        1,
        "--save",
        tmp_path / "run",
    ]
    assert glm.shell(flags, status=2, NPUS_PER_NODE=2).count("line 2: the image") == 1


def wait_for_step(run, step, process):
    deadline = time.monotonic() + 200
    while not (run / "metrics.jsonl").exists() or (run / "metrics.jsonl").read_text().count("\n") < step:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def test_sigterm_saves_and_a_second_job_is_refused_meanwhile(glm, job, tmp_path):
    flags = [*job, "--train-iters", 10000, "--num-workers", 1, "--save", tmp_path]
    process = glm.start(flags, NPROC_PER_NODE=2)
    try:
        wait_for_step(tmp_path, 2, process)
        assert "is in use" in glm.refuses(flags)
    finally:
        process.send_signal(signal.SIGTERM)
    assert "SIGTERM" in finish(process, status=143)
    assert (tmp_path / f"checkpoints/step-{len(steps(tmp_path))}/checkpoint.json").is_file()


def test_a_copy_runs_its_own_code_and_a_crash_on_one_rank_ends_the_job(glm, job, tmp_path):
    copy, new = tmp_path / "my recipe", [sys.executable, "-m", "tunebook", "new", "glm4v_moe", tmp_path / "my recipe"]
    assert [subprocess.run(new, capture_output=True, check=False).returncode for _ in range(2)] == [0, 2]
    readme = (copy / "README.md").read_text()
    assert {*re.findall(r"^bash ('.*?'|\S+)", readme, re.MULTILINE)} == {f"'{copy}/run.sh'"} and "../../" not in readme
    assert readme.count("tunebook.load(") == readme.count(f"recipe='{copy}')") > 0
    source = (copy / "trainer.py").read_text()
    # Rank 0 is left waiting, as in a collective that no closed connection would end.
    trap = "import os, time; time.sleep(500) if os.environ['RANK'] == '0' else {}['only on rank one']\n"
    (copy / "trainer.py").write_text(source.replace("        steps_done =", f"        {trap}        steps_done ="))
    process = glm.start(job, "--save", tmp_path / "run", script=copy / "run.sh", NPROC_PER_NODE=2)
    printed = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and "rank 1 failed" in printed
    assert printed.count("Traceback") == printed.count("KeyError: 'only on rank one'") == 1


@pytest.mark.scale
def test_two_launches_form_one_job(glm, job, plain, tmp_path):
    cluster = {"NNODES": 2, "NPROC_PER_NODE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [glm.start(job, "--shard-size", 2, "--save", tmp_path, NODE_RANK=n, **cluster) for n in (0, 1)]
    for node in nodes:
        finish(node)
    assert read_json(tmp_path / "args.json")["world_size"] == 4
    assert_same_training(tmp_path, plain)


@pytest.mark.scale
def test_a_killed_rank_ends_the_job(glm, job, tmp_path):
    process = glm.start(job, "--train-iters", 10000, "--save", tmp_path, NPROC_PER_NODE=2)
    try:
        wait_for_step(tmp_path, 2, process)
    finally:
        psutil.Process(process.pid).children()[1].kill()
    printed = process.communicate(timeout=60)[0]
    assert process.returncode == 137 and "was killed by SIGKILL" in printed


@pytest.mark.scale
def test_modelarts_processes_per_card_join_without_torchrun(glm, job, plain, tmp_path):
    cluster = {"RANK_SIZE": 2, "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
    for card in [glm.start(job, "--save", tmp_path, RANK_ID=n, ASCEND_DEVICE_ID=n, **cluster) for n in (0, 1)]:
        finish(card)
    assert read_json(tmp_path / "args.json")["world_size"] == 2
    assert_same_training(tmp_path, plain)


@pytest.mark.scale
def test_two_nodes_form_one_job_under_modelarts_variables(glm, job, plain, tmp_path):
    cluster = {
        "MA_NUM_HOSTS": 2,
        "MA_NUM_GPUS": 1,
        "VC_WORKER_HOSTS": "127.0.0.1,127.0.0.2",
        "MASTER_PORT": free_port(),
    }
    # The nodes share no folder, only --train-url.
    flags = [*job, "--train_url", tmp_path / "store", "--stop-at-step", 3]
    nodes = [
        glm.start(flags, "--save", tmp_path / f"node-{n}", VC_TASK_INDEX=n, OMP_NUM_THREADS=1, **cluster)
        for n in (0, 1)
    ]
    for node in nodes:
        finish(node)
    assert read_json(tmp_path / "store/args.json")["world_size"] == 2
    assert "resuming after step 3" in glm(flags, "--save", tmp_path / "new machine")
    assert_same_training(tmp_path / "store", plain)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seed", 1], "--seed was 42 and is now 1"),
        (["--global-batch-size", 2], "--global-batch-size was 4 and is now 2"),
        (["--no-freeze-projector", "--train-iters", 6], "it trained other parameters"),
        (["--train-iters", 3], "already at step 5"),
    ],
)
def test_resuming_another_run_is_refused(glm, job, plain, flags, cause):
    assert cause in glm.refuses(job, flags, "--save", plain)


def test_resuming_with_other_data_or_weights_is_refused(glm, job, plain, chats, tmp_path):
    fewer = write_lines(tmp_path / "fewer.jsonl", read_lines(chats)[:-1])
    assert "training data differs" in glm.refuses(
        job, "--data-path", fewer, "--data-dir", chats.parent, "--save", plain
    )
    assert "base model differs" in glm.refuses(job, "--load", plain / "export", "--save", plain)


def test_a_folder_that_is_no_run_is_left_alone(glm, job, tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    assert "is not a run" in glm.refuses(job, "--save", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_damaged_checkpoint_falls_back_on_the_one_before(glm, job, plain, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-4", "step-5"]
    with (run / "checkpoints/step-5/__0_0.distcp").open("r+b") as file:
        file.seek(50_000)
        file.write(b"oops")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert "is damaged" in glm.refuses("export", "--load", run / "checkpoints/step-5", "--save", tmp_path / "export")
    printed = glm(job, "--save", run)
    assert "step-5 is damaged" in printed and "resuming after step 4" in printed
    assert steps(run) == steps(plain) and not changed_tensors(run / "export", plain / "export")


def test_checksums_cover_files_of_any_name(glm, job, tmp_path, monkeypatch):
    planned = FileSystemWriter.prepare_global_plan

    def renamed(self, plans):
        return [replace(plan, storage_data=replace(plan.storage_data, prefix="part")) for plan in planned(self, plans)]

    monkeypatch.setattr(FileSystemWriter, "prepare_global_plan", renamed)
    glm(job, "--stop-at-step", 1, "--save", tmp_path)
    assert read_json(tmp_path / "checkpoints/step-1/checkpoint.json")["files"].keys() == {".metadata", "part0.distcp"}


def test_a_failing_evaluation_does_not_cost_the_checkpoint(glm, job, plain, chats, tmp_path):
    picture, row = tmp_path / "0-0.png", read_lines(chats)[0]
    picture.write_text("no image")
    flags = [*job, "--eval-data-path", write_lines(tmp_path / "rows.jsonl", [row]), "--no-eval-first"]
    flags += ["--allow-overlap", "--eval-interval", 2, "--save-interval", 2, "--save", tmp_path / "run"]
    assert "0-0.png is broken" in glm.refuses(flags)
    shutil.copy(chats.parent / picture.name, picture)
    assert "resuming after step 2" in glm(flags)
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl") if "eval/loss" in line] == [2, 4, 5]
    assert steps(tmp_path / "run") == steps(plain)


def test_a_full_disk_keeps_the_checkpoint_before(glm, job, plain, tmp_path):
    glm(job, "--stop-at-step", 2, "--keep-checkpoints", 1, "--save", tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        printed = glm(job, "--keep-checkpoints", 1, "--save", tmp_path, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not save" in printed and "File too large" in printed and "resumes from step 2" in printed
    glm(job, "--save", tmp_path)
    assert not changed_tensors(tmp_path / "export", plain / "export")


def test_export_best_picks_the_best_evaluated_step(glm, job, chats, tmp_path):
    flags = ["--eval-data-path", chats, "--eval-interval", 1, "--lr", 0.3, "--warmup-ratio", 1, "--keep-checkpoints", 1]
    glm(job, flags, "--export-best", "loss", "--max-new-tokens", 1, "--save", tmp_path / "run")
    losses = {
        line["step"]: line["eval/loss"] for line in read_lines(tmp_path / "run/metrics.jsonl") if "eval/loss" in line
    }
    best = min(range(1, 6), key=losses.get)
    assert best < 5 and read_json(tmp_path / "run/export/args.json")["exported_step"] == best
    glm("eval", "--load", tmp_path / "run", "--eval-data-path", chats, "--save", tmp_path / "eval")
    assert read_json(tmp_path / "eval/eval.json")["loss"] == pytest.approx(losses[best], abs=1e-5)


def test_tensorboard_and_the_profiler(glm, job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    glm(job, "--report-to", "tensorboard", "--profiling", "--save", tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(steps(tmp_path))
    assert "aten::" in next(tmp_path.glob("profile/*.json")).read_text()
