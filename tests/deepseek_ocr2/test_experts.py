"""The experts on devices without a grouped kernel: their values, and how often they wait and launch."""

from collections import Counter
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings, strategies
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DeepseekOcr2ForConditionalGeneration

from tests.helpers import assert_same_training, predictions
from tunebook.recipes.deepseek_ocr2.config import Config
from tunebook.recipes.deepseek_ocr2.model.parts import load_model
from tunebook.recipes.deepseek_ocr2.model.tiny import tiny_config, tiny_processor
from tunebook.sources.models import find_source
from tunebook.vlm.kernels import grouped
from tunebook.vlm.objectives.loss import next_token_loss
from tunebook.vlm.planning.workload import text_sample

aten = torch.ops.aten
EXPERTS, BUSY, SPARSE_LAYERS = 64, 40, 11
A100, L40, H100, B200, RTX_5090 = (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)


@pytest.mark.parametrize("multiply", [grouped.by_expert, grouped.in_blocks, grouped.in_kernel])
@settings(max_examples=25)
@given(counts=strategies.lists(strategies.sampled_from([0, 0, 1, 2, 7, 90]), min_size=1, max_size=9).filter(any))
def test_each_method_gives_each_row_its_experts_product(multiply, counts):
    torch.manual_seed(0)
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    rows, weight = inputs = (
        torch.randn(len(owners), 8).requires_grad_(),
        torch.randn(len(counts), 12, 8).requires_grad_(),
    )
    found = multiply(rows, weight, groups := grouped.Groups.of(owners, len(counts)))
    expected, direction = torch.einsum("mi,moi->mo", rows, weight[owners]), torch.randn_like(found)
    results = ((each, torch.autograd.grad(each, inputs, direction)) for each in (found, expected))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)
    assert len(groups.blocks.experts) * groups.blocks.size <= 1.5 * len(rows)


def test_an_idle_experts_gradient_is_zero_whatever_the_kernel_leaves(monkeypatch):
    def careless(rows, weight, offs):
        (weight := weight.clone()).register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(1), torch.nan))
        return torch.cat([rows[:2] @ weight[0], rows[2:] @ weight[2]])

    monkeypatch.setattr(grouped.moe, "_grouped_mm", careless)
    weight = torch.ones(3, 4, 4, requires_grad=True)
    grouped.in_kernel(torch.ones(5, 4), weight, grouped.Groups.of(torch.tensor([0, 0, 2, 2, 2]), 3)).sum().backward()
    assert weight.grad[:, 0, 0].tolist() == [2, 0, 3]


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 3, "--recompute"], ["--lora-rank", 3, "--quantize", "nf4"]])
def test_a_run_is_the_same_without_the_kernel(ocr, job, pages, tmp_path, monkeypatch, flags):
    flags = [*job, *flags, "--train-iters", 2, "--eval-data-path", pages]
    ocr(flags, "--save", tmp_path / "with")
    monkeypatch.setattr(grouped, "has_grouped_kernel", lambda *_: False)
    monkeypatch.setattr(grouped, "WIDEST_NARROW", 8)
    monkeypatch.setattr(grouped, "in_kernel", None)
    ocr(flags, "--save", tmp_path / "without")
    assert_same_training(tmp_path / "without", tmp_path / "with", tolerance=1e-5)
    assert predictions(tmp_path / "without") == predictions(tmp_path / "with")


class Counting(TorchDispatchMode):
    """The operators that run. Reading the experts' bounds is a wait, and on these tensors any other reading raises."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.calls, plain = Counter(), torch.Tensor.tolist

        def tolist(tensor):
            if tensor.is_cpu:
                return plain(tensor)
            self.calls["waits"] += 1
            return [*accumulate([1] * BUSY + [0] * (EXPERTS - BUSY))]

        for kind in (torch.Tensor, FakeTensor):
            monkeypatch.setattr(kind, "tolist", tolist)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.overloadpacket] += 1
        self.calls["for an expert"] += func is aten.mm.out
        self.calls["integer sorts"] += func.overloadpacket in (aten.sort, aten.topk) and not args[0].is_floating_point()
        return func(*args, **kwargs or {})


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it needs a driver to index a fake CUDA tensor")
@pytest.mark.parametrize(
    ("capability", "dtype", "tokens", "waits"),
    [
        *((capability, torch.bfloat16, 4096, 1) for capability in (A100, L40, RTX_5090)),
        (H100, torch.float16, 4096, 1),
        (A100, torch.bfloat16, 8, 0),
    ],
)
def test_a_gpu_waits_at_most_once_for_a_layers_products(monkeypatch, request, capability, dtype, tokens, waits):
    """At the real sizes, with the preset's adapters. Fake CUDA tensors take no backward pass."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    request.addfinalizer(grouped.has_grouped_kernel.cache_clear)
    with FakeTensorMode(), torch.no_grad(), Counting(monkeypatch) as counting:
        groups = grouped.Groups.of(torch.empty(tokens, 6, dtype=torch.long, device="cuda"), EXPERTS)
        for shape in [(1792, 1280), (16, 1280), (1792, 16), (1280, 896), (16, 896), (1280, 16)]:
            sizes = (groups.rows, shape[1]), (EXPERTS, *shape)
            output = grouped.grouped_linear(*(torch.empty(each, dtype=dtype, device="cuda") for each in sizes), groups)
            assert output.is_cuda and output.shape == (groups.rows, shape[0])
    assert [counting.calls[name] for name in ("waits", aten.mm, aten.bmm)] == [waits, 2 * BUSY * waits, 6 - 2 * waits]


@pytest.mark.parametrize("capability", [H100, B200])
def test_a_gpu_with_the_kernel_uses_it(monkeypatch, request, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    request.addfinalizer(grouped.has_grouped_kernel.cache_clear)
    assert grouped.has_grouped_kernel(torch.device("cuda", 0), torch.bfloat16)


@pytest.mark.parametrize(("recompute", "passes"), [(False, SPARSE_LAYERS), (True, 2 * SPARSE_LAYERS - 1)])
def test_a_micro_batch_with_lora_waits_once_for_each_pass_through_a_layer(tmp_path, monkeypatch, recompute, passes):
    """With the real numbers of layers and experts, forward and backward on the meta device."""
    sizes = tiny_config(processor := tiny_processor())
    sizes.text_config.update({"num_hidden_layers": 1 + SPARSE_LAYERS, "n_routed_experts": EXPERTS})
    sizes.text_config.update({"mlp_layer_types": ["dense"] + ["sparse"] * SPARSE_LAYERS, "num_experts_per_tok": 6})
    DeepseekOcr2ForConditionalGeneration(sizes).save_pretrained(tmp_path)
    config = Config(device="cpu", lora_rank=4, recompute=recompute)
    model = load_model(config, find_source(str(tmp_path)), processor, training=True).model.to("meta").train()
    monkeypatch.setattr(grouped, "has_grouped_kernel", lambda *_: False)
    monkeypatch.setattr(grouped, "WIDEST_NARROW", 8)
    with Counting(monkeypatch) as counting:
        next_token_loss(model, [text_sample(100)] * 2, torch.float32).backward()
    assert counting.calls["waits"] == passes
    assert counting.calls["for an expert"] == 2 * BUSY * (passes + SPARSE_LAYERS)
    assert counting.calls[aten.bmm] >= 4 * passes + 8 * SPARSE_LAYERS
    assert not any(
        counting.calls[name] for name in ("integer sorts", aten.bucketize, aten.searchsorted, aten._grouped_mm)
    )
