from types import SimpleNamespace

import pytest
import torch

from tunebook.cli.launch import plan_launch
from tunebook.core import device, dtype
from tunebook.core.errors import InputError
from tunebook.hardware.ranks import process_group_backend
from tunebook.model import attention

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def devices(monkeypatch):
    """Pretends to have these devices. torch knows the name `npu` only once torch_npu is imported."""

    def pretend(**counts):
        monkeypatch.setattr(device, "device_count", lambda kind: {"cpu": 1, **counts}.get(kind, 0))
        monkeypatch.setattr("tunebook.cli.launch.device_count", device.device_count)
        fake_torch = SimpleNamespace(device=lambda kind, index=None: SimpleNamespace(type=kind, index=index))
        monkeypatch.setattr(device, "torch", fake_torch)

    return pretend


@pytest.mark.parametrize(
    ("counts", "expected"),
    [({"npu": 2, "cuda": 2, "mps": 1}, "npu"), ({"cuda": 2, "mps": 1}, "cuda"), ({"mps": 2}, "mps"), ({}, "cpu")],
)
def test_the_order_of_devices_and_the_local_rank(devices, monkeypatch, counts, expected):
    devices(**counts)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert vars(device.resolve_device()) == {"type": expected, "index": 1 if counts else None}


def test_the_flag_overrides_and_a_missing_device_is_an_error(devices):
    devices(npu=8, cuda=2)
    assert vars(device.resolve_device("cuda:1")) == {"type": "cuda", "index": 1}
    for requested, cause in [
        ("cuda:2", "sees 2 cuda"),
        ("mps", "sees 0 mps"),
        ("tpu", "takes npu"),
        ("cuda:x", "takes npu"),
    ]:
        with pytest.raises(InputError, match=cause):
            device.resolve_device(requested)


def test_default_device_map(devices, monkeypatch):
    devices(cuda=1)
    assert device.default_device_map(CUDA) == "cuda:0"
    devices(cuda=4)
    assert device.default_device_map(CUDA) == "auto" and device.default_device_map(CPU) == "cpu"
    assert device.default_device_map(CUDA, sharded=True) is None
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert device.default_device_map(CUDA) == "cuda:0"
    with monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        assert device.default_device_map(CUDA) is None
    monkeypatch.setattr("transformers.integrations.is_deepspeed_zero3_enabled", lambda: True)
    assert device.default_device_map(CUDA) is None


@pytest.mark.parametrize(
    ("flag", "where", "stored", "has_bf16", "expected"),
    [
        ("fp16", CUDA, torch.float32, True, torch.float16),
        (None, CUDA, torch.float32, True, torch.float32),
        (None, CUDA, torch.float16, True, torch.float16),
        (None, CUDA, None, True, torch.bfloat16),
        (None, CUDA, None, False, torch.float16),
        (None, CUDA, torch.bfloat16, False, torch.float16),
        (None, CPU, torch.bfloat16, True, torch.float32),
        ("bf16", CPU, None, True, torch.bfloat16),
    ],
)
def test_dtype(monkeypatch, flag, where, stored, has_bf16, expected):
    monkeypatch.setattr(dtype, "supports_bf16", lambda _: has_bf16)
    assert dtype.resolve_dtype(flag, where, stored) == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")
@pytest.mark.parametrize(("flag", "warns"), [("bf16", True), ("fp16", False), ("fp32", False)])
def test_a_dtype_that_the_cpu_emulates_gets_a_warning(monkeypatch, flag, warns):
    warnings = []
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: True)
    monkeypatch.setattr(dtype.log, "warning", lambda *message: warnings.append(message))
    dtype.resolve_dtype(flag, torch.device("cpu"))
    assert bool(warnings) == warns


def test_a_launch_takes_every_accelerator_unless_told_otherwise(devices, monkeypatch):
    devices(npu=8)
    assert [plan_launch(name).processes for name in (None, "npu:3", "cpu")] == [8, 1, 1]
    for name, value, cause in [
        ("NPUS_PER_NODE", "9", "npu:8"),
        ("NNODES", "2", "MASTER_ADDR"),
        ("NNODES", "two", "whole number"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(InputError, match=cause):
            patch.setenv(name, value)
            plan_launch(None)


@pytest.mark.parametrize(
    ("installed", "capability", "compute", "expected"),
    [
        (True, (9, 0), torch.bfloat16, "flash_attn"),
        (True, (9, 0), torch.float32, "sdpa"),
        (True, (7, 5), torch.float16, "sdpa"),
        (False, (9, 0), torch.bfloat16, "sdpa"),
    ],
)
def test_flash_attention_is_taken_where_it_can_run(monkeypatch, installed, capability, compute, expected):
    monkeypatch.setattr(attention, "is_flash_attn_2_available", lambda: installed)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert attention.resolve_attention("auto", CUDA, compute) == expected
    assert attention.resolve_attention("auto", CPU, compute) == "sdpa"
    assert process_group_backend(CUDA) == "cpu:gloo,cuda:nccl"
