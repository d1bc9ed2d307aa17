import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoProcessor

from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.helpers import (
    assert_same_training,
    changed_tensors,
    figures,
    predictions,
    read_json,
    read_lines,
    steps,
    tensors,
)
from tunebook.data.sampling import Order, assign_to_ranks
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources.models import find_source
from tunebook.vlm.forward import packed_inputs
from tunebook.vlm.objectives.loss import next_token_loss

TOWER_TRAINS = ["--no-freeze-vision-encoder", "--no-freeze-projector"]
ONE_AT_A_TIME = ["--no-balance", "--micro-batch-size", 1]
ALL_SHARDED = ["--ep-size", 1, "--frozen-weights", "sharded"]
VARIANTS = {
    "frozen tower": [*ONE_AT_A_TIME, *ALL_SHARDED],
    "trained tower": [*ONE_AT_A_TIME, *TOWER_TRAINS],
    "only the tower": [*ONE_AT_A_TIME, *TOWER_TRAINS, "--freeze-text-decoder"],
    "recomputed": [*TOWER_TRAINS, "--recompute", "--micro-batch-size", 2, "--loss-type", "sample"],
    "lora": ["--lora-rank", 4, *ONE_AT_A_TIME, *ALL_SHARDED, "--recompute", "--no-freeze-projector"],
    # The ranks fill different numbers of micro-batches, from a batch that does not divide.
    "by tokens": [*TOWER_TRAINS, "--micro-batch-tokens", 130, "--global-batch-size", 5, "--no-balance"],
}


@pytest.fixture(scope="module")
def runs(glm, job, chats, tmp_path_factory):
    """Each variant in one process and on two FSDP2 ranks, and one run that stops on two ranks."""
    folder = tmp_path_factory.mktemp("runs")
    common = [*job, "--eval-data-path", chats, "--no-eval-first", "--eval-batch-size", 5]
    for name, flags in VARIANTS.items():
        glm(common, flags, "--save", folder / "one" / name)
    glm.on_ranks(
        2,
        *([common, flags, "--save", folder / "two" / name] for name, flags in VARIANTS.items()),
        [common, VARIANTS["trained tower"], "--stop-at-step", 2, "--save", folder / "stopped"],
        [common, TOWER_TRAINS, "--dtype", "bf16", "--save", folder / "bf16"],
    )
    return folder


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("loss_type", ["token", "sample"])
def test_packed_logits_loss_and_gradients_equal_the_stock_models(base, chats, attention, loss_type, monkeypatch):
    monkeypatch.setattr("tunebook.vlm.objectives.loss.LOGITS_PER_CHUNK_ON_CPU", 7000)
    reference, processor = stock.load(base)
    rows = read_lines(chats)[:4]
    results = stock.losses(reference, processor, rows, chats.parent)
    expected = sum(loss * (count if loss_type == "token" else 1) for loss, count in results)
    expected.backward()

    config = Config(
        device="cpu", attn_impl=attention, loss_type=loss_type, freeze_vision_encoder=False, freeze_projector=False
    )
    model = load_model(config, find_source(str(base)), training=True).model
    dataset = conversations(chats, processor, config)
    samples = [dataset.load(index, 0) for index in range(4)]
    loss = next_token_loss(model, samples, torch.float32)
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    divisor = sum(sample.count for sample in samples)
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(
            model.get_parameter(name).grad / divisor, parameter.grad / divisor, atol=1e-5, rtol=0
        )

    logits = torch.cat([reference(**stock.inputs(processor, row, chats.parent)).logits for row in rows], dim=1)
    torch.testing.assert_close(model(**packed_inputs(model, samples, torch.float32)).logits, logits, atol=5e-5, rtol=0)


def test_training_follows_a_plain_loop(runs, base, chats):
    model, processor = stock.load(base)
    groups = [
        {
            "params": [weight for weight in model.parameters() if (weight.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer, rows, expected = torch.optim.AdamW(groups), read_lines(chats), []
    for start, rate in zip([0, 4, 8, 0, 4], steps(runs / "one/trained tower", "lr"), strict=True):
        results = stock.losses(model, processor, rows[start : start + 4], chats.parent)
        loss = sum(loss * count for loss, count in results) / sum(count for _, count in results)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert steps(runs / "one/trained tower") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("flags", [["--micro-batch-size", 2], ["--micro-batch-tokens", 150], []])
def test_the_size_of_micro_batches_changes_nothing(glm, job, runs, tmp_path, flags):
    glm(job, TOWER_TRAINS, flags, "--save", tmp_path)
    assert_same_training(tmp_path, runs / "one/trained tower")
    if not flags:
        speeds = zip(steps(tmp_path, "tokens_per_s"), steps(tmp_path, "seconds"), strict=True)
        assert steps(tmp_path, "micro_batch_fill") == pytest.approx([100 * rate * time / 4096 for rate, time in speeds])
        assert steps(tmp_path, "micro_batches") == [1] * 5


def test_the_last_layers_experts_get_only_the_supervised_positions(base, chats):
    config, seen = Config(device="cpu"), []
    model = load_model(config, find_source(str(base)), training=True).model
    for layer in model.model.language_model.layers[1:]:
        for part in (layer.mlp.gate, layer.mlp.experts, layer.mlp.shared_experts):
            part.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:-1].numel()))
    sample = conversations(chats, AutoProcessor.from_pretrained(base), config).load(0, 0)
    next_token_loss(model, [sample], torch.float32)
    assert seen == [sample.tokens] * 4 + [sample.count] * 2


def test_the_second_rank_holds_only_text(chats):
    rows, order = read_lines(chats), Order(11, 4, seed=None)
    shares = [assign_to_ranks(order.indices(step), 2, 1, costs=None) for step in range(1, 6)]
    images = [
        sum(len(rows[index]["images"]) for share in shares for part in share[rank] for index in part) for rank in (0, 1)
    ]
    assert images[0] > 0 == images[1]


@pytest.mark.parametrize("name", VARIANTS)
def test_two_ranks_match_one_process(runs, name):
    one, two = runs / "one" / name, runs / "two" / name
    assert len(list(two.glob("checkpoints/step-5/*.distcp"))) == read_json(two / "args.json")["world_size"] == 2
    assert_same_training(one, two)
    assert steps(one, "expert_max_load") == pytest.approx(steps(two, "expert_max_load"), abs=0.02)
    assert figures(one) == pytest.approx(figures(two), abs=1e-4)
    assert predictions(one) == predictions(two)
    torch.testing.assert_close(tensors(one / "export"), tensors(two / "export"), atol=5e-4, rtol=0)


def test_generation_equals_the_stock_models(runs, chats):
    model, processor = stock.load(runs / "two/trained tower/export")
    expected = [stock.answer(model, processor, row, chats.parent, 6) for row in read_lines(chats)]
    assert predictions(runs / "two/trained tower") == expected


def test_resuming_equals_the_uninterrupted_run(glm, job, runs, tmp_path):
    flags = [*job, *VARIANTS["trained tower"], "--num-workers", 2, "--save", tmp_path]
    assert "stopped at step 2" in glm(flags, "--stop-at-step", 2)
    assert not (tmp_path / "export").exists()
    assert "resuming after step 2" in glm(flags)
    assert steps(tmp_path) == steps(runs / "one/trained tower")
    assert not changed_tensors(tmp_path / "export", runs / "one/trained tower/export")


def test_a_checkpoint_of_two_ranks_resumes_on_one(glm, job, runs):
    glm(job, VARIANTS["trained tower"], "--save", runs / "stopped")
    assert_same_training(runs / "stopped", runs / "one/trained tower")


def test_frozen_weights_stay_bit_identical(runs, base):
    everything = tensors(base).keys()
    weights = {name for name in everything if "e_score_correction_bias" not in name}
    tower = {name for name in weights if ".visual." in name}
    assert changed_tensors(base, runs / "two/frozen tower/export") == weights - tower
    assert changed_tensors(base, runs / "two/only the tower/export") == tower


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(glm, job, runs, tmp_path, dtype):
    glm(job, TOWER_TRAINS, "--dtype", dtype, "--lr", 0, "--train-iters", 2, "--save", tmp_path)
    assert steps(tmp_path)[0] == pytest.approx(steps(runs / "one/trained tower")[0], abs=0.03)
    assert steps(tmp_path)[0] != steps(runs / "one/trained tower")[0]


def test_bf16_on_two_ranks_follows_fp32(runs):
    assert_same_training(runs / "bf16", runs / "one/trained tower", tolerance=0.03)


def test_router_loss_adds_the_stock_gradient(glm, base, chats, job, tmp_path):
    glm(job, "--global-batch-size", 1, "--train-iters", 1, "--router-aux-loss", 5, "--save", tmp_path)
    model, processor = stock.load(base)
    model.model.visual.requires_grad_(False)
    batch = stock.inputs(processor, read_lines(chats)[0], chats.parent)
    model.config.text_config.router_aux_loss_coef = 5.0
    output = model(**batch, labels=stock.labels(processor, batch["input_ids"]), output_router_logits=True)
    output.loss.backward()
    assert steps(tmp_path) == pytest.approx([(output.loss - 5 * output.aux_loss).item()], abs=1e-4)
    assert steps(tmp_path, "grad_norm") == pytest.approx(
        [torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()], rel=1e-4
    )


def test_recomputation_covers_both_stacks_and_spares_a_frozen_tower(base, chats):
    def forward_passes(**settings):
        config = Config(device="cpu", recompute=True, **settings)
        model = load_model(config, find_source(str(base)), training=True).model.train()
        calls = []
        for block in (model.model.visual.blocks[0].attn, model.model.language_model.layers[0].self_attn):
            block.register_forward_pre_hook(lambda module, _: calls.append(type(module).__name__))
        sample = conversations(chats, AutoProcessor.from_pretrained(base), config).load(0, 0)
        next_token_loss(model, [sample], torch.float32).backward()
        return calls.count("Glm4vMoeVisionAttention"), calls.count("Glm4vMoeTextAttention")

    assert forward_passes(freeze_vision_encoder=False) == (2, 2)
    assert forward_passes() == (1, 2)


def test_a_missing_embedding_is_an_error_or_is_drawn(glm, job, base, tmp_path):
    name, folder = "model.language_model.embed_tokens.weight", shutil.copytree(base, tmp_path / "base")
    save_file({key: value for key, value in tensors(base).items() if key != name}, folder / "model.safetensors")
    flags = [*job, "--load", folder, "--freeze-part", "embed_tokens", "--save", tmp_path / "run"]
    assert f"lacks {name}" in glm.refuses(flags)
    assert f"{name} is not in the checkpoint" in glm(flags, "--init-strategy", "xavier_normal")
    table, padding = (
        tensors(tmp_path / "run/export")[name],
        read_json(base / "config.json")["text_config"]["pad_token_id"],
    )
    assert table.std() == pytest.approx(0.02, rel=0.05) and not table[padding].any()
    assert tensors(base)[name][padding].any()  # so a loaded row was not zeroed in the tests above
