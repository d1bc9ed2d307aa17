"""The products and the attention for AMD's processors, against torch's own. They run on any processor with oneDNN."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.helpers import assert_same_gradients
from tunebook import environment
from tunebook.hardware import attend_in_strips, attention, memory, products, use_fastest_products
from tunebook.hardware.blocked_weights import BlockedWeights
from tunebook.vlm.objectives import loss

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
IN_MKL = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::_slow_conv2d_forward", "aten::slow_conv_transpose2d"}


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [(1,), (47,), (3, 29), (2100,)])
@pytest.mark.parametrize(("width", "bias"), [(500, True), (2051, False)])
def test_linear_layers_give_torchs_values_and_gradients_without_mkl(rows, width, bias):
    stock = nn.Sequential(nn.Linear(width, 520, bias), nn.ReLU(inplace=True), nn.Linear(520, 530, bias))
    use_fastest_products(ours := copy.deepcopy(stock))
    inputs, direction = torch.randn(*rows, width), torch.randn(*rows, 530) / 50
    if rows == (2100,):  # So many would find the kink.
        stock[1] = ours[1] = nn.Tanh()

    def results(model):
        output = model(own := inputs.clone().requires_grad_())
        output.backward(direction)
        return output, own.grad

    with torch.profiler.profile() as profile:
        found = results(ours)
    torch.testing.assert_close(found, results(stock), atol=1e-5, rtol=1e-5)
    assert_same_gradients(ours, stock)
    # torch keeps the very smallest convolutions for itself.
    assert rows == (1,) or not IN_MKL & {event.name for event in profile.events()}


def test_other_processors_dtypes_and_tracers_get_torchs_own(monkeypatch):
    use_fastest_products(layer := nn.Linear(512, 512))
    monkeypatch.setattr(products, "onednn_product", None)
    assert layer(torch.ones(0, 512)).shape == (0, 512)
    with torch.autocast("cpu"):
        assert layer(torch.ones(1, 512)).dtype == torch.bfloat16
    assert "aten.linear" in str(torch.export.export(layer, (torch.ones(64, 512),)).graph)
    assert layer.double()(torch.ones(1, 512).double()).dtype == torch.float64
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    use_fastest_products(layer := nn.Linear(512, 512))
    assert type(layer) is nn.Linear


def test_the_chunked_loss_gives_the_plain_gradients(monkeypatch):
    monkeypatch.setattr(products, "ADDED_AT_ONCE", 500 * 400)
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK_ON_CPU", 60 * 1000)
    inputs = torch.randn(120, 400, requires_grad=True), (torch.randn(1000, 400) / 20).requires_grad_()
    targets, weights = torch.randint(1000, (120,)), torch.rand(120)
    with torch.profiler.profile() as profile:
        found = loss.chunked_cross_entropy(*inputs, targets, weights)
    expected = functional.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="none") @ weights
    torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs)) for each in (found, expected)))
    assert not IN_MKL & {event.name for event in profile.events()}


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_strips_gives_sdpas_values_and_gradients(monkeypatch, causal):
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 64)
    states = [torch.randn(2, heads, 150, 24, requires_grad=True) for heads in (4, 2, 2)]
    found = attend_in_strips(*states, scale=0.3, causal=causal)
    expected = functional.scaled_dot_product_attention(*states, scale=0.3, is_causal=causal, enable_gqa=True)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, states, direction)) for each in (found, expected)))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "a:1"}, "a:1"),
        ({"PYTORCH_ALLOC_CONF": "a:1"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_cuda_gets_expandable_segments_unless_the_user_has_chosen(monkeypatch, given, expected, tmp_path):
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(environment, "NVIDIA_DRIVER", tmp_path)
    assert (given | environment.allocator_settings()).get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_blocked_copies_serve_only_their_own_weights_and_only_while_there_is_room():
    use_fastest_products(layer := nn.Linear(512, 512))
    experts, rows = torch.randn(3, 512, 512), torch.randn(2, 512)
    blocked = BlockedWeights([layer.weight, experts], room=3 * layer.weight.nbytes)
    weights = [experts[2], experts[0], experts[1], experts[0].T, experts[0].clone()]
    with torch.no_grad(), blocked.used():
        torch.testing.assert_close(layer(rows[None]), functional.linear(rows[None], layer.weight, layer.bias))
        for weight in weights:
            torch.testing.assert_close(products.product(rows, weight), rows @ weight.T, atol=1e-4, rtol=0)
    assert [blocked.product(rows, each, None) is not None for each in weights] == [True, True, False, False, False]


def test_free_memory_is_within_the_limit_of_a_cgroup(tmp_path, monkeypatch):
    (tmp_path / "job/task").mkdir(parents=True)
    for group, limit in {"job": 5000, "job/task": "max"}.items():
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 500\n")
    (tmp_path / "own").write_text("0::/job/task\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.free_bytes(torch.device("cpu")) == 3500
