from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel
from transformers import modeling_flash_attention_utils as flash

from tests.devices import assert_accelerator_follows_cpu, assert_nothing_is_read_back
from tests.helpers import assert_same_training, tensors
from tunebook.core.training.step import TrainStep


@pytest.mark.parametrize(
    "flags",
    [
        ["--no-freeze-vision-encoder", "--micro-batch-size", 2, "--router-aux-loss", 1],
        ["--lora-rank", 2, "--cache-vision"],
    ],
)
def test_the_accumulation_never_waits_for_the_device(glm, job, tmp_path, flags):
    assert_nothing_is_read_back(glm, [*job, *flags], tmp_path)


def test_an_accelerator_follows_the_cpu(glm, job, chats, accelerator, tmp_path):
    assert_accelerator_follows_cpu(glm, [*job, "--eval-data-path", chats], accelerator, tmp_path)


def test_flash_attention_gets_each_sample_and_picture_as_a_segment(glm, job, tmp_path, monkeypatch):
    """With a stand-in for flash-attn's kernel, below transformers' own wrapper."""
    causalities = set()

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, dropout_p=0.0):
        lengths = cu_seqlens_q.diff().tolist()
        assert cu_seqlens_q.dtype == torch.int32 and torch.equal(cu_seqlens_q, cu_seqlens_k)
        assert max_seqlen_q == max_seqlen_k == max(lengths)
        causalities.add(causal)
        segments = zip(*(states.transpose(0, 1).split(lengths, dim=1) for states in (q, k, v)), strict=True)
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return torch.cat([scaled_dot_product_attention(*each, **options) for each in segments], dim=1).transpose(0, 1)

    flags = [*job, "--no-freeze-vision-encoder", "--micro-batch-size", 4]
    glm(flags, "--save", tmp_path / "sdpa")
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: (None, varlen, None, None, None))
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)  # it would ask the hub
    monkeypatch.setattr(PreTrainedModel, "_flash_attn_can_dispatch", lambda *_, **__: True)
    monkeypatch.setattr("tunebook.core.vlm.loading.resolve_attention", lambda *_: "flash_attn")
    glm(flags, "--save", tmp_path / "flash")
    assert_same_training(tmp_path / "flash", tmp_path / "sdpa", tolerance=1e-5)
    assert causalities == {True, False}


def test_bf16_computes_over_fp32_weights_and_accumulates_in_fp32(glm, job, tmp_path, monkeypatch):
    accumulate, computed, sums = TrainStep._accumulate, set(), []

    def watching(self, batch, loss_sum):
        layer = self.model.model.language_model.layers[1]
        assert isinstance(layer, FSDPModule)
        for module in (layer.self_attn.q_proj, layer.mlp.gate):
            module.register_forward_hook(
                lambda module, *_: computed.add((type(module) is nn.Linear, module.weight.dtype))
            )
        parts = []
        for micro_batch in batch.micro_batches:
            accumulate(self, replace(batch, micro_batches=[micro_batch]), loss_sum)
            parts.append(layer.self_attn.q_proj.weight.grad.full_tensor())
            self.optimizer.zero_grad()
        total = accumulate(self, batch, loss_sum)
        sums.append((layer.self_attn.q_proj.weight.grad.full_tensor().clone(), sum(parts)))
        stored = {(weight.requires_grad, weight.dtype) for weight in self.model.parameters()}
        assert stored == {(True, torch.float32), (False, torch.bfloat16)}
        return total

    monkeypatch.setattr(TrainStep, "_accumulate", watching)
    glm(job, "--dtype", "bf16", "--lr", 1e-6, "--train-iters", 1, "--save", tmp_path)
    assert computed == {(True, torch.bfloat16), (False, torch.float32)}
    ((accumulated, expected),) = sums
    torch.testing.assert_close(accumulated, expected, rtol=1e-6, atol=1e-9)  # a sum in bf16 would be off by 4e-3
    name = "model.language_model.layers.1.self_attn.q_proj.weight"
    moved = tensors(tmp_path / "export")[name] - tensors(job[1])[name]
    assert moved.abs().median() == pytest.approx(1e-6, rel=0.2)  # far below a step of bf16
