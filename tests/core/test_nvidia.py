"""A host whose GPUs the installed torch cannot use. The driver and the GPUs are simulated."""

import os
import sys
import warnings

import pytest
import torch

from tests.helpers import ROOT
from tunebook.cli import command
from tunebook.core import device, nvidia
from tunebook.core.errors import InputError

TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update"


@pytest.fixture
def host(monkeypatch, tmp_path):
    def pretend(driver, capability, built="13.0"):
        script = f'#!/bin/sh\nif [ $# = 0 ]; then echo "| Driver Version: 550.54  CUDA Version: {driver} |"; '
        (tmp_path / "nvidia-smi").write_text(script + f"else echo {capability}; fi")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(torch.version, "cuda", built)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(device.ascend, "import_torch_npu", lambda: None)
    return pretend


@pytest.mark.parametrize(
    ("driver", "capability", "built", "remedy"),
    [
        ("12.4", "8.0", "13.0", r"driver is too old.*torch==\S+\+cu126 .*/whl/cu126"),
        ("12.8", "12.0", "13.0", "upgrade the driver to 580"),
        ("11.4", "8.0", "13.0", "upgrade the driver to 580"),
        ("13.0", "9.0", None, "without CUDA.*cu130"),
        ("13.0", "9.0", "13.0", "torch sees none"),
    ],
)
def test_a_job_does_not_fall_back_on_the_cpu(host, monkeypatch, driver, capability, built, remedy):
    host(driver, capability, built)
    for requested in (None, "cuda"):
        with pytest.raises(InputError, match=f"(?s){remedy}"):
            device.resolve_device(requested)
    assert device.resolve_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.resolve_device().type == "cpu"


def test_torchs_one_warning_is_enough_and_doctor_fails(host, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(nvidia, "_nvidia_smi", lambda *_: "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(TOO_OLD, stacklevel=1)))
    monkeypatch.setattr(sys, "argv", ["tunebook", "doctor", "--save", str(tmp_path)])
    assert command.main() == 2 and "offers CUDA 12.4" in capsys.readouterr().err


@pytest.mark.parametrize(("capability", "fits"), [((7, 0), False), ((8, 9), True), ((11, 0), False), ((13, 0), True)])
def test_a_gpu_that_the_build_lacks_is_refused(host, monkeypatch, capability, fits):
    host("13.0", "7.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "the GPU")
    try:
        nvidia.require_kernels(torch.device("cuda", 0))
    except InputError as error:
        assert not fits and ("cu126" in str(error)) == (capability == (7, 0))
    else:
        assert fits


def test_the_install_command_has_the_tested_versions():
    assert all(
        f"{name}=={number}\n" in (ROOT / "constraints/torch.txt").read_text() for name, number in nvidia.TESTED.items()
    )
