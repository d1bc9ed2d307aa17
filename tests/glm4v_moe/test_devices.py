from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers import modeling_flash_attention_utils as flash

from tests.devices import assert_accelerator_follows_cpu, assert_nothing_is_read_back
from tests.helpers import assert_same_training, tensors
from tunebook.training.step import TrainStep
from tunebook.vlm.kernels import varlen


@pytest.mark.parametrize(
    "flags",
    [
        ["--no-freeze-vision-encoder", "--micro-batch-size", 2, "--router-aux-loss", 1],
        ["--lora-rank", 2, "--cache-vision", "--micro-batch-tokens", 100],
    ],
)
def test_the_accumulation_never_waits_for_the_device(glm, job, tmp_path, flags):
    assert_nothing_is_read_back(glm, [*job, *flags], tmp_path)


def test_an_accelerator_follows_the_cpu(glm, job, chats, accelerator, tmp_path):
    assert_accelerator_follows_cpu(glm, [*job, "--eval-data-path", chats], accelerator, tmp_path)


def test_flash_attention_gets_each_sample_and_picture_as_a_segment(glm, job, tmp_path, monkeypatch):
    """With a stand-in for flash-attn's kernel, below transformers' own wrapper."""
    causalities = set()

    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, dropout_p=0.0):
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
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: (None, kernel, None, None, None))
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)  # it would ask the hub
    monkeypatch.setattr(PreTrainedModel, "_flash_attn_can_dispatch", lambda *_, **__: True)
    monkeypatch.setattr("tunebook.vlm.loading.resolve_attention", lambda *_: "flash_attn")
    glm(flags, "--save", tmp_path / "flash")
    assert_same_training(tmp_path / "flash", tmp_path / "sdpa", tolerance=1e-5)
    assert causalities == {True, False}


def stand_in_kernel(operator, calls, *, shift=0):
    """For one of torch's CUDA kernels. A call must fit its schema, and give the shape that its meta function does."""

    def kernel(*args, **kwargs):
        predicted = operator(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)[0]
        given = dict(zip((each.name for each in operator.default._schema.arguments), args, strict=False)) | kwargs
        is_flash = "cum_seq_q" in given
        names = (
            ("cum_seq_q", "max_q", "is_causal") if is_flash else ("cu_seqlens_q", "max_seqlen_q", "custom_mask_type")
        )
        bounds, longest, causal = map(given.get, names)
        assert bounds.dtype == torch.int32 and longest == bounds.diff().max() and args[0].ndim == 4 - is_flash
        assert is_flash or (args[0].shape == args[1].shape and given["compute_log_sumexp"] == args[0].requires_grad)
        allowed = torch.block_diag(*(torch.ones(n, n).tril(shift if causal else n) for n in bounds.diff())).bool()
        calls.append((is_flash, bool(causal), len(bounds) - 1))
        states = (each.transpose(-3, -2) for each in args[:3])
        output = scaled_dot_product_attention(*states, allowed, scale=given["scale"], enable_gqa=True).transpose(-3, -2)
        assert output.shape == predicted.shape
        return (output,)

    return kernel


@pytest.mark.parametrize("broken", [0, 1, 2])
def test_cuda_attends_to_a_packed_row_in_one_call_with_a_kernel_that_proves_right(
    glm, job, tmp_path, monkeypatch, request, broken
):
    flags, calls = [*job, "--no-freeze-vision-encoder", "--recompute", "--train-iters", 2], []
    glm(flags, "--save", tmp_path / "one by one")
    monkeypatch.setattr(varlen, "DEVICE_TYPE", "cpu")
    for number, name in enumerate(("_flash_attention_forward", "_efficient_attention_forward")):
        kernel = stand_in_kernel(getattr(torch.ops.aten, name), calls, shift=int(number < broken))
        monkeypatch.setattr(torch.ops.aten, name, kernel)
    varlen.find_kernel.cache_clear()
    request.addfinalizer(varlen.find_kernel.cache_clear)
    assert ("sample by sample" in glm(flags, "--save", tmp_path / "at once")) == (broken == 2)
    assert_same_training(tmp_path / "at once", tmp_path / "one by one", tolerance=1e-5)
    # In each of two steps three layers, of which two are recomputed, on four samples.
    assert [is_flash for is_flash, *rest in calls if rest == [True, 4]] == [not broken] * 10 * (broken < 2)
    assert calls.count((True, False, 3)) >= 4  # the first step's pictures, in two blocks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("heads", "key_heads", "causal"), [(96, 8, True), (12, 12, False)])
def test_a_gpu_has_a_kernel_for_packed_rows(accelerator, dtype, heads, key_heads, causal):
    if accelerator != "cuda":
        pytest.skip("these kernels are CUDA's")
    assert varlen.find_kernel(torch.device("cuda", 0), dtype, heads, key_heads, 128, causal)


def test_bf16_computes_over_fp32_weights_and_accumulates_in_fp32(glm, job, tmp_path, monkeypatch):
    accumulate, computed, sums = TrainStep._accumulate, set(), []

    def watching(self, batch, loss_sum):
        layer = self.model.model.language_model.layers[1]
        assert len(batch.micro_batches) == 4 and not any(isinstance(each, FSDPModule) for each in self.model.modules())
        for module in (layer.self_attn.q_proj, layer.mlp.gate):
            module.register_forward_hook(
                lambda module, *_: computed.add((type(module) is nn.Linear, module.weight.dtype))
            )
        parts = []
        for micro_batch in batch.micro_batches:
            accumulate(self, replace(batch, micro_batches=[micro_batch]), loss_sum)
            parts.append(layer.self_attn.q_proj.weight.grad)
            self.optimizer.zero_grad()
        total = accumulate(self, batch, loss_sum)
        sums.append((layer.self_attn.q_proj.weight.grad.clone(), sum(parts)))
        stored = {(weight.requires_grad, weight.dtype) for weight in self.model.parameters()}
        assert stored == {(True, torch.float32), (False, torch.bfloat16)}
        return total

    monkeypatch.setattr(TrainStep, "_accumulate", watching)
    glm(job, "--dtype", "bf16", "--micro-batch-size", 1, "--lr", 1e-6, "--train-iters", 1, "--save", tmp_path)
    assert computed == {(True, torch.bfloat16), (False, torch.float32)}
    ((accumulated, expected),) = sums
    torch.testing.assert_close(accumulated, expected, rtol=1e-6, atol=1e-9)  # a sum in bf16 would be off by 4e-3
    name = "model.language_model.layers.1.self_attn.q_proj.weight"
    moved = tensors(tmp_path / "export")[name] - tensors(job[1])[name]
    assert moved.abs().median() == pytest.approx(1e-6, rel=0.2)  # far below a step of bf16
