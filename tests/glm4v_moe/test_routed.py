"""LoRA on the routed tokens, against peft's merged weights."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.helpers import read_lines
from tunebook.model.experts import find_experts, to_file_layout
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.freeze import LORA_PARAMETERS
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources.models import find_source
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.generation.decoding import generate
from tunebook.vlm.objectives.loss import next_token_loss


def write_adapter(base, folder, rank, spread):
    """By peft itself, on the experts alone."""
    settings = LoraConfig(r=rank, lora_alpha=3 * rank, target_modules=[], target_parameters=LORA_PARAMETERS)
    torch.manual_seed(0)
    model = get_peft_model(stock.load(base)[0], settings)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=spread)
    model.save_pretrained(folder)
    return folder


def load(adapter, base, chats, **settings):
    config = Config(device="cpu", **settings)
    dataset = conversations(chats, stock.load(base)[1], config)
    return load_model(config, find_source(str(adapter)), training=True), [dataset.load(n, 0) for n in range(4)]


@pytest.mark.parametrize(("rank", "recompute"), [(1, False), (3, True), (8, False)])
def test_loss_and_gradients_equal_pefts(base, chats, tmp_path, rank, recompute):
    reference, processor = stock.load(base)
    reference = PeftModel.from_pretrained(reference, write_adapter(base, tmp_path, rank, 0.1), is_trainable=True)
    results = stock.losses(reference, processor, read_lines(chats)[:4], chats.parent)
    count = sum(count for _, count in results)
    expected = sum(loss * count for loss, count in results) / count
    expected.backward()

    loaded, samples = load(tmp_path, base, chats, recompute=recompute)
    # Two forward passes before one backward pass: each is recomputed with its own rows.
    loss = (
        sum(next_token_loss(loaded.model.train(), half, torch.float32) for half in (samples[:2], samples[2:])) / count
    )
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    factors = {name: weight for name, weight in reference.base_model.model.named_parameters() if "lora_" in name}
    assert len(factors) == 8
    for name, weight in factors.items():
        found = loaded.model.get_parameter(name).grad
        assert weight.grad.abs().max() > 1e-4
        torch.testing.assert_close(to_file_layout(found) if found.ndim == 3 else found, weight.grad, atol=1e-6, rtol=0)


class NewShapes(TorchDispatchMode):
    """Of the tensors that operations allocate."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        if not func.is_view:
            self.shapes |= {tuple(sorted(leaf.shape)) for leaf in tree_leaves(output) if torch.is_tensor(leaf)}
        return output


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_one_device_never_copies_the_frozen_experts(base, chats, dtype):
    loaded, samples = load(base, base, chats, lora_rank=2, dtype=dtype, recompute=True)
    with NewShapes() as seen:
        next_token_loss(loaded.model.train(), samples, loaded.dtype).backward()
        with evaluating(loaded.model, loaded.dtype):
            generate(loaded.model, samples, loaded.dtype, stop_tokens=[0], max_new_tokens=2)
    assert (2, 8, 64) in seen.shapes  # a factor's gradient
    assert not seen.shapes & {(8, 64, 64), (8, 32, 64)}


def test_bf16_keeps_the_effect_of_a_young_adapter(base, chats, tmp_path):
    """The share of the true change in one layer's output that arrives, by projection onto it."""
    torch.manual_seed(0)
    hidden, scores = torch.randn(4096, 64).bfloat16(), torch.rand(4096, 8)
    shares, choices = scores.topk(2)

    def effect(model, dtype):
        experts = find_experts(model)[0]
        with torch.no_grad():
            adapted = experts.outermost(hidden.to(dtype), choices, shares)
            for name in experts.adapters:
                experts.factors(name)[1].weight.zero_()
            return (adapted.double() - experts.outermost(hidden.to(dtype), choices, shares)).flatten()

    adapter = write_adapter(base, tmp_path, 8, 3e-5)
    true, merged = (
        effect(PeftModel.from_pretrained(stock.load(base)[0].to(dtype), adapter), dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    routed = effect(load(adapter, base, chats, dtype="bf16")[0].model, torch.bfloat16)
    kept = {name: (found @ true / (true @ true)).item() for name, found in [("merged", merged), ("routed", routed)]}
    print(kept)
    assert kept["merged"] < 0.3 and kept["routed"] == pytest.approx(1, abs=0.05)
