"""The set-up, with a recording stand-in for torch_npu whose calls are then looked up in the wheel."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForImageTextToText

from tests.helpers import ROOT
from tests.npu import wheel
from tunebook.console import log_to_console
from tunebook.core import ascend, device
from tunebook.core.errors import InputError
from tunebook.data.samples import Batch, MicroBatch
from tunebook.hardware import ranks
from tunebook.hardware.memory import peak_memory_gib
from tunebook.recipes.glm4v_moe.model import vision_encoder as tower
from tunebook.recipes.glm4v_moe.model.parts import units
from tunebook.recipes.glm4v_moe.model.tiny import tiny_config, tiny_processor
from tunebook.settings.common import RunConfig
from tunebook.settings.language import LanguageConfig
from tunebook.settings.mesh import Mesh
from tunebook.training import step
from tunebook.training.profiler import start_profiler
from tunebook.vlm.kernels import npu_fusion
from tunebook.vlm.parallel.sharding import shard
from tunebook.weights.load import build_empty

CPU, NPU = torch.device("cpu"), SimpleNamespace(type="npu", index=3)


@pytest.fixture
def torch_npu(monkeypatch):
    module = mock.MagicMock()
    module.npu.get_device_name.return_value, module.npu.utils.get_cann_version.return_value = "Ascend910B3", "9.1.0"
    ascend.ascend_host.cache_clear()
    monkeypatch.setattr(ascend, "import_torch_npu", lambda: module)
    monkeypatch.setattr(torch, "npu", module.npu, raising=False)
    yield module
    ascend.ascend_host.cache_clear()


@pytest.mark.parametrize("version", wheel.VERSIONS)
def test_the_set_up_calls_only_what_the_wheel_defines(torch_npu, version, tmp_path):
    device.activate_device(NPU)
    torch_npu.npu.set_device.assert_called_once_with(NPU)
    torch_npu.npu.set_compile_mode.assert_called_once_with(jit_compile=False)
    assert torch_npu.npu.config.allow_internal_format is False
    assert b'name == "allow_internal_format"' in wheel.archive(version).read("torch_npu/npu/npu_config.py")

    torch_npu.npu.max_memory_allocated.return_value = 2**31
    assert peak_memory_gib(NPU) == 2
    torch_npu.npu.utils.is_support_inf_nan.return_value = False
    assert ascend.pop_hidden_overflow()
    start_profiler(tmp_path, NPU, 10)
    activities = torch_npu.profiler.ProfilerActivity
    assert torch_npu.profiler.profile.call_args.kwargs["activities"] == [activities.CPU, activities.NPU]

    definitions = {
        "npu.get_device_name": ("npu/__init__.py", "get_device_name"),
        "npu.is_bf16_supported": ("npu/utils.py", "is_bf16_supported"),
        "npu.utils.get_cann_version": ("npu/utils.py", "get_cann_version"),
        "npu.set_device": ("npu/utils.py", "set_device"),
        "npu.set_compile_mode": ("npu/npu_config.py", "set_compile_mode"),
        "npu.max_memory_allocated": ("npu/memory.py", "max_memory_allocated"),
        "npu.utils.is_support_inf_nan": ("npu/utils.py", "is_support_inf_nan"),
        "npu.get_npu_overflow_flag": ("npu/utils.py", "get_npu_overflow_flag"),
        "npu.clear_npu_overflow_flag": ("npu/utils.py", "clear_npu_overflow_flag"),
        "profiler.schedule": ("profiler/scheduler.py", "Schedule", "__init__"),
        "profiler.tensorboard_trace_handler": ("profiler/profiler.py", "tensorboard_trace_handler"),
        "profiler.profile": ("profiler/profiler.py", "profile", "__init__"),
        "profiler.profile().start": ("profiler/profiler.py", "profile", "start"),
    }
    for name, args, kwargs in (call for call in torch_npu.mock_calls if not call[0].endswith("__bool__")):
        accepted = wheel.parameters(version, *definitions[name])
        assert kwargs.keys() <= accepted and len(args) + len(kwargs) <= len(accepted), name


@pytest.fixture
def backend_that_cannot_split(monkeypatch):
    """Rank 1 of four, on torch's fake backend. Like HCCL, it cannot split a group that is bound to a device."""
    start = dist.init_process_group

    def init_process_group(backend, device_id=None, **_):
        assert backend == "cpu:gloo,npu:hccl"
        start("fake", store=FakeStore(), rank=1, world_size=4)
        if device_id:
            dist.group.WORLD.bound_device_id = torch.device("privateuseone", device_id.index)
        monkeypatch.setattr(type(dist.group.WORLD._get_backend(CPU)), "supports_splitting", False, raising=False)

    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: CPU)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("mesh", "expected"),
    [(Mesh(4, 2), {"replicate": 2, "shard": 2}), (Mesh(4, 4, ep_size=2), {"shard": 2, "experts": 2})],
)
def test_meshes_are_built_on_a_backend_that_cannot_split(backend_that_cannot_split, mesh, expected):
    model = build_empty(AutoModelForImageTextToText.from_config, tiny_config(tiny_processor()))
    ranks.start_process_group(NPU)
    shard(model, units(model), CPU, torch.float32, mesh)
    built = model.model.language_model.layers[1].mlp.experts.down_proj.device_mesh
    assert dict(zip(built.mesh_dim_names, built.shape, strict=True)) == expected


def test_no_collective_takes_fp64():
    with pytest.raises(TypeError, match="fp64"):
        ranks.sum_over_ranks(torch.zeros(1, dtype=torch.float64))


def test_fp16_never_meets_fused_adamw_and_sees_a_saturated_overflow(torch_npu, monkeypatch):
    model, config = nn.Linear(2, 1), RunConfig(lr=0.1)
    monkeypatch.setattr(step, "compute_device", lambda _: NPU)
    assert step.build_optimizer(model, config, torch.bfloat16).defaults["fused"]
    optimizer = step.build_optimizer(model, config, torch.float16)
    assert not optimizer.defaults["fused"]

    def accumulate(*_):
        model.weight.grad = torch.ones_like(model.weight)
        return torch.ones(())

    train = step.TrainStep(model, optimizer, config, 10, torch.float16)
    monkeypatch.setattr(train, "_accumulate", accumulate)
    monkeypatch.setattr(torch, "get_device_module", lambda kind: torch_npu.npu if kind is NPU else torch.cpu)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    torch_npu.npu.utils.is_support_inf_nan.return_value = False
    torch_npu.npu.get_npu_overflow_flag.side_effect = [True, False]
    for number, moves in [(1, False), (2, True)]:
        before = model.weight.detach().clone()
        train(Batch(number, [MicroBatch([])], 1, 1, 1), None)
        assert torch.equal(model.weight, before) != moves and train.counters.loss_scale == 2**15
    first_seed, second_seed = torch_npu.npu.manual_seed.call_args_list
    assert first_seed != second_seed


def test_a_host_with_npus_does_not_train_on_its_cpu_unasked(monkeypatch, tmp_path):
    monkeypatch.setattr(ascend, "DRIVER", tmp_path)
    monkeypatch.setattr(device, "device_count", lambda kind: kind == "cpu")
    with pytest.raises(InputError, match=r"torch-npu is not installed.*--device cpu"):
        device.resolve_device()
    assert device.resolve_device("cpu").type == "cpu"


@pytest.mark.parametrize(("arguments", "autoload"), [(["doctor"], "1"), (["luke_squad"], "1"), (["luke_squad"], "0")])
def test_the_real_wheel_without_cann_gets_one_line(tmp_path, arguments, autoload):
    """Unpacked on one process's path, where it fails as an installed one would."""
    archive = wheel.archive(wheel.VERSIONS[-1])
    archive.extractall(tmp_path, [name for name in archive.namelist() if ".dist-info/" in name or name.endswith(".py")])
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = os.environ | {"PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
    command = [sys.executable, "-m", "tunebook", *arguments]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "set_env.sh" in line and "pip uninstall torch-npu" in line


@pytest.mark.parametrize(
    ("chip", "has_bf16", "cann", "warning", "fuses", "samples"),
    [
        ("Ascend910B3", True, "9.1.0", None, True, True),
        ("Ascend910_9391", True, "10.0.RC1", None, True, True),
        ("Ascend910B3", True, "8.3.RC1", "written for CANN 9.1", True, False),
        ("Ascend910B3", True, "", "written for CANN 9.1", True, False),
        ("Ascend910ProB", False, "9.1.0", "older than the 910B", False, False),
        ("Ascend310P3", False, "9.1.0", "made for inference", False, False),
    ],
)
def test_an_older_host_falls_back_and_says_why(
    torch_npu, monkeypatch, capsys, chip, has_bf16, cann, warning, fuses, samples
):
    torch_npu.npu.get_device_name.return_value, torch_npu.npu.is_bf16_supported.return_value = chip, has_bf16
    torch_npu.npu.utils.get_cann_version.return_value = cann
    monkeypatch.setattr(ascend, "CANN_IMPORTS", ("scipy",))
    log_to_console()
    device.activate_device(NPU)
    warnings = capsys.readouterr().out.splitlines()[1:]
    assert [warning in line for line in warnings] == [True] * bool(warning)
    assert (npu_fusion.is_wanted(LanguageConfig(), NPU), tower._samples_bicubically(NPU)) == (fuses, samples)


def test_positions_from_the_host_are_the_stock_ones(monkeypatch):
    model = AutoModelForImageTextToText.from_config(tiny_config(tiny_processor()))
    picture, table = tower.example_picture(model.config), model.model.visual.embeddings.position_embedding.weight

    def features_and_gradient():
        features = tower.run_vision_encoder(model.model, picture)
        return features, torch.autograd.grad(features.square().sum(), table)

    expected = features_and_gradient()
    tower.interpolate_where_possible(model)
    monkeypatch.setattr(tower, "_samples_bicubically", lambda _: False)
    torch.testing.assert_close(features_and_gradient(), expected, rtol=0, atol=0)


@pytest.mark.skipif(os.path.exists("/usr/local/Ascend"), reason="it would find the real CANN")  # noqa: PTH110
@pytest.mark.parametrize("start", [[sys.executable, "-m", "tunebook"], ["bash", ROOT / "recipes/luke_squad/run.sh"]])
def test_both_commands_get_cann_and_its_tuning(tmp_path, start):
    """The stand-ins print the environment in which torch is imported."""
    (tmp_path / "set_env.sh").write_text('export LIBS="/cann:$NEVER_SET" GOT="$#" ASCEND_HOME_PATH=/cann; false')
    (tmp_path / "torch_npu.py").touch()
    (tmp_path / "torch.py").write_text("import os; os.execvp('env', ['env'])")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    host = {"CANN_DIR": str(tmp_path), "TASK_QUEUE_ENABLE": "0", "PYTHONPATH": path, "PYTHON": sys.executable}
    printed = subprocess.check_output([*start, "doctor"], env=os.environ | host, text=True)
    expected = {"LIBS=/cann:", "GOT=0", "TASK_QUEUE_ENABLE=0", "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"}
    assert expected <= set(printed.splitlines())
