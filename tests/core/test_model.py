import copy
import importlib

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import distributed, nn
from transformers import (
    CLIPVisionConfig,
    LlamaConfig,
    LlamaForCausalLM,
    LlavaConfig,
    LlavaForConditionalGeneration,
    Qwen3VLVisionConfig,
    Qwen3VLVisionModel,
)

from tunebook.core.conv3d import patch_conv3d
from tunebook.core.errors import InputError
from tunebook.core.init import STRATEGIES, initialise_parameters, looks_uninitialised
from tunebook.hardware import ranks
from tunebook.model.attention import set_attention
from tunebook.model.flops import count_needed_flops
from tunebook.model.parameters import apply_patterns, count_parameters, trainable_parameters
from tunebook.model.wrappers import delegate, language_backbone
from tunebook.settings.mesh import Mesh
from tunebook.vlm.parallel.sharding import shard

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def llava():
    vision = CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    return LlavaForConditionalGeneration(
        LlavaConfig(text_config=LlamaConfig(**SIZES, vocab_size=9), vision_config=vision)
    )


@pytest.mark.parametrize(
    ("strategy", "std"),
    [
        ("zero", 0),
        ("uniform", 0.1 / 3**0.5),
        ("normal", 0.02),
        ("xavier_uniform", (2 / 500) ** 0.5),
        ("xavier_normal", (2 / 500) ** 0.5),
        ("kaiming_uniform", (2 / 400) ** 0.5),
        ("kaiming_normal", (2 / 400) ** 0.5),
        ("orthogonal", (1 / 400) ** 0.5),
    ],
)
def test_strategies_fill_only_what_is_missing_or_broken(strategy, std, capsys):

    model = nn.Sequential(nn.Linear(400, 100), nn.Linear(1, 1), nn.Linear(3, 3))
    model[0].bias.data[3] = torch.nan
    model[2].weight.data.fill_(3e7)
    before = copy.deepcopy(model.state_dict())
    names = initialise_parameters(model, strategy, ["0.weight"])
    assert names == ["0.weight", "0.bias", "2.weight"] and len(STRATEGIES) == 8
    assert model[0].weight.std().item() == pytest.approx(std, rel=0.02)
    assert not any(map(looks_uninitialised, model.parameters()))
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items() if name not in names)
    printed = capsys.readouterr().out
    assert all(name in printed for name in names)


@pytest.mark.parametrize(
    ("values", "broken"),
    [
        ([5.0], False),
        ([torch.inf], True),
        ([2e7, -2e7], True),
        ([5e7] + [0] * 9, True),
        ([5e7] + [0] * 999, False),
        ([], False),
    ],
)
def test_what_looks_uninitialised(values, broken):
    assert looks_uninitialised(torch.tensor(values)) == broken


def test_without_a_strategy_it_is_an_error():
    model = nn.Linear(2, 2)
    assert initialise_parameters(model, None) == []
    with pytest.raises(InputError, match="lacks weight"):
        initialise_parameters(model, None, ["weight"])
    model.bias.data[0] = torch.nan
    with pytest.raises(InputError, match="NaN, infinite or huge values in bias"):
        initialise_parameters(model, None)


@pytest.mark.parametrize("shape", [(2, 3, 2, 4, 3), (2, 3, 5, 9, 7), (3, 4, 8, 6)])
@pytest.mark.parametrize("bias", [True, False])
def test_conv3d_as_a_matrix_product(shape, bias):
    original = nn.Conv3d(3, 5, (2, 4, 3), stride=(2, 4, 3), bias=bias)
    patched = copy.deepcopy(original)
    assert (patch_conv3d(patched), patch_conv3d(patched)) == (1, 0)
    assert patched.state_dict().keys() == original.state_dict().keys()
    inputs = torch.randn(shape, requires_grad=True)
    results = []
    for layer in (original, patched):
        with torch.profiler.profile() as trace:
            output = layer(inputs)
        assert any("conv" in event.name for event in trace.events()) == (layer is original)
        results.append([output, *torch.autograd.grad(output.square().sum(), [inputs, *layer.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("options", [{"stride": 1}, {"padding": 1}, {"dilation": 2}, {"groups": 2}])
def test_other_conv3d_layers_are_left_alone(options):
    layer = nn.Conv3d(2, 2, 2, **{"stride": 2} | options)
    assert patch_conv3d(layer) == 0 and type(layer) is nn.Conv3d


def test_attention_reaches_sub_configs_and_legacy_flags():
    config = llava().config
    config.vision_config.use_flash_attn, config.llm_attn_implementation = False, "eager"
    config.undeclared = LlamaConfig()
    for name, expected in [("flash_attn", "flash_attention_2"), ("eager", "eager")]:
        set_attention(config, name)
        nested = (config, config.text_config, config.vision_config, config.undeclared)
        assert {item._attn_implementation for item in nested} == {config.llm_attn_implementation} == {expected}
        assert config.vision_config.use_flash_attn == (name == "flash_attn")


@pytest.fixture
def group_of_one():
    ranks.start_process_group(torch.device("cpu"))
    yield
    distributed.destroy_process_group()


def test_the_language_backbone_under_wrappers(group_of_one):
    model = llava()
    expected = model.model.language_model
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    for wrapped in (model, adapted, nn.parallel.DistributedDataParallel(adapted)):
        assert language_backbone(wrapped) is expected
    sharded = llava()
    shard(sharded, [sharded.model.language_model], torch.device("cpu"), torch.bfloat16, Mesh(1, 1, cpu_offload=True))
    assert language_backbone(sharded) is sharded.model.language_model and "FSDP" in type(sharded).__name__


def test_delegation():
    wrapper = nn.Module()
    wrapper.llm = LlamaForCausalLM(LlamaConfig(**SIZES, vocab_size=9))
    delegate(wrapper, "llm")
    ids = torch.tensor([[1, 3]])
    assert torch.equal(wrapper(ids).logits, wrapper.llm(ids).logits)
    assert torch.equal(wrapper.generate(ids, max_new_tokens=2), wrapper.llm.generate(ids, max_new_tokens=2))
    twin = copy.deepcopy(wrapper)
    assert twin.get_input_embeddings() is twin.llm.model.embed_tokens
    with pytest.raises(AttributeError, match="no method fly"):
        delegate(wrapper, "llm", ["fly"])


def test_patterns_and_counts():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    apply_patterns(model, freeze=["0.", "*.bias"], train=["0.bias"])
    assert list(trainable_parameters(model)) == ["0.bias", "1.weight"]
    groups = {"first": {"trainable": 3, "total": 9}, "rest": {"trainable": 12, "total": 16}}
    assert count_parameters(model, {"first": ["0."], "rest": [""]}) == {"trainable": 15, "total": 25, "groups": groups}
    with pytest.raises(InputError, match="--train-part 7 matches no parameter"):
        apply_patterns(model, train=["7"])
    with pytest.raises(LookupError, match=r"1\.weight"):
        count_parameters(model, {"first": ["0."]})


@pytest.mark.parametrize("recipe", ["deepseek_ocr2", "glm4v_moe", "luke_squad", "vision_petl"])
def test_any_rank_can_write_the_tiny_model(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda *_: 1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_: 2)
    importlib.import_module(f"tunebook.recipes.{recipe}.model.tiny").write_tiny(tmp_path)
    assert (tmp_path / "config.json").is_file() and (tmp_path / "model.safetensors").is_file()


def test_flops_are_counted_within_each_image_and_beside_any_kind_of_query_layer():
    config = Qwen3VLVisionConfig(
        depth=1, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=2, deepstack_visual_indexes=[]
    )
    encoder, counts = Qwen3VLVisionModel(config), []
    encoder.other = nn.ModuleDict({"qkv": nn.Sequential(nn.Conv2d(1, 3, 1))})  # as in some of timm's models
    count_needed_flops(encoder, counts.append)

    def flops(images):
        counts.clear()
        encoder(torch.zeros(16 * images, 24), torch.tensor([[1, 4, 4]] * images))
        return sum(counts)

    assert flops(3) == 3 * flops(1) > 0
