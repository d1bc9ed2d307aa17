"""Checks that every recipe makes of accelerators, and what of them a CPU can show."""

import contextlib

import pytest
import torch

from tests.helpers import assert_same_training, predictions, steps
from tunebook.core.device import device_count
from tunebook.core.errors import RunError
from tunebook.training.step import TrainStep


def assert_nothing_is_read_back(recipe, flags, folder):
    """Runs a step's accumulation on the meta device, where reading any value raises."""
    accumulate = TrainStep._accumulate

    def on_meta(self, batch, loss_sum):
        assert len(batch.micro_batches) > 1
        self.device = torch.device("meta")
        self.model.to(self.device)
        total = accumulate(self, batch, loss_sum)
        assert total.is_meta and any(weight.grad is not None for weight in self.model.parameters())
        raise RunError("the accumulation ran")

    def grouped_product(rows, weights, offs):
        return rows @ weights[0]  # torch's own takes only bf16 on this device

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainStep, "_accumulate", on_meta)
        patch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it refuses this device
        patch.setattr("transformers.integrations.moe._grouped_mm", grouped_product)
        assert "the accumulation ran" in recipe(flags, "--save", folder, status=1)


def assert_accelerator_follows_cpu(recipe, flags, kind, folder):
    """fp32, the device's half precision, fp16, a resume, and two devices if there are two."""
    flags, device = [*flags, "--no-eval-first"], ["--device", f"{kind}:0"]
    recipe(flags, "--save", folder / "cpu")
    recipe(flags, device, "--dtype", "fp32", "--stop-at-step", 2, "--save", folder / "fp32")
    recipe(flags, device, "--dtype", "fp32", "--profiling", "--save", folder / "fp32")
    assert_same_training(folder / "fp32", folder / "cpu", tolerance=2e-3)  # convolutions may round to TF32
    assert len(predictions(folder / "fp32")) == len(predictions(folder / "cpu"))
    assert min(steps(folder / "fp32", "peak_memory_gib")) > 0 and any((folder / "fp32/profile").iterdir())

    recipe(flags, device, "--dtype", "bf16", "--num-workers", 1, "--save", folder / "bf16")
    assert kind != "cuda" or not torch.backends.cuda.cudnn_sdp_enabled()
    assert steps(folder / "bf16") == pytest.approx(steps(folder / "cpu"), abs=0.1)
    recipe(flags, device, "--dtype", "fp16", "--save", folder / "fp16")  # its first steps may be skipped
    assert steps(folder / "fp16")[0] == pytest.approx(steps(folder / "cpu")[0], abs=0.02)
    if device_count(kind) > 1:
        recipe.shell(flags, "--device", kind, "--dtype", "fp32", "--save", folder / "two", NPROC_PER_NODE=2)
        assert_same_training(folder / "two", folder / "cpu", tolerance=2e-3)
