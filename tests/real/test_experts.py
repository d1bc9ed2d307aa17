"""LoRA on a model whose experts and routers are real, against the stock model with peft."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoModelForCausalLM

from tests.helpers import torchrun
from tests.real import experts_worker as job
from tunebook import LanguageConfig
from tunebook.model.lora import reset_lora


@pytest.fixture(scope="module")
def stock():
    model = AutoModelForCausalLM.from_pretrained(job.MODEL, dtype=torch.float32)
    settings = LoraConfig(r=job.RANK, lora_alpha=2 * job.RANK, target_modules=[], target_parameters=job.EXPERTS)
    reset_lora(inject_adapter_in_model(settings, model), LanguageConfig().seed)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer, losses = torch.optim.AdamW(weights.values(), lr=job.LR, weight_decay=0), []
    ids, labels = (torch.nn.utils.rnn.pad_sequence(job.tokens(), True, filler) for filler in (0, -100))
    for _ in range(job.STEPS):
        optimizer.zero_grad()
        (loss := model(ids, labels=labels).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: weight.grad for name, weight in weights.items()}


def ours(folder, ranks, quantize="none"):
    torchrun(ranks, job.__name__, folder / "result.pt", quantize)
    return torch.load(folder / "result.pt")


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_losses_and_the_last_gradients_are_the_stock_models(stock, tmp_path, ranks):
    (losses, gradients), (expected_losses, expected) = ours(tmp_path, ranks), stock
    assert gradients.keys() == expected.keys() and all(gradient.any() for gradient in expected.values())
    worst = max((gradients[name] - expected[name]).abs().max().item() for name in expected)
    print(losses, expected_losses, "largest difference in a gradient", worst)
    assert losses == pytest.approx(expected_losses, abs=1e-5) and worst < 1e-5


def test_a_4_bit_base_has_nearly_the_same_loss(stock, tmp_path):
    print(losses := ours(tmp_path, 1, "nf4")[0], stock[0])
    assert losses[0] == pytest.approx(stock[0][0], rel=0.1) and losses[0] != stock[0][0] and losses[-1] < losses[0]
