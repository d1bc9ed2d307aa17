"""Adapters that other tools wrote give what peft gives, or are refused with their cause."""

import dataclasses
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file
from transformers import AutoProcessor, AutoTokenizer

from tests.adapters import (
    PREFIX,
    WEIGHTS,
    assert_close,
    change_settings,
    stock_model,
    write_per_expert,
    write_with_peft,
)
from tests.glm4v_moe import stock
from tests.helpers import assert_same_training, changed_tensors, read_json, read_lines, steps, tensors
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources import find_source
from tunebook.sources.adapters import ANY_VALUE, SOME_VALUES
from tunebook.vlm import loading
from tunebook.vlm.building.self_check import FastPaths

ATTENTION = ["q_proj", "v_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
DECODER = r".*language_model.*\.(q_proj|gate_proj|up_proj|down_proj)"
PROJECTOR = "model.visual.merger.proj.weight"


@pytest.fixture(autouse=True)
def without_the_self_check(monkeypatch):
    """It does not look at adapters, and would take most of the time here."""
    monkeypatch.setattr(loading, "choose_fast_paths", lambda *_: FastPaths(packing=True, chunked_loss=True))


@pytest.fixture(scope="module")
def logits_of(base, chats):
    batch = stock.inputs(AutoProcessor.from_pretrained(base), read_lines(chats)[2], chats.parent)
    return torch.no_grad()(lambda model: model.eval()(**batch).logits)


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    write_with_peft(stock_model(base), folder, target_modules=ATTENTION)
    return folder


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.fixture
def refusal(glm, tmp_path):
    return lambda folder: glm.refuses("export", "--load", folder, "--merge", "--save", tmp_path / "merged")


def ours(folder):
    return load_model(Config(device="cpu"), find_source(str(folder)), training=False).model


@pytest.fixture
def assert_gives(glm, base, logits_of, tmp_path):
    """Loaded, merged, and exported again for peft."""

    def check(adapter, reference):
        expected = logits_of(reference)
        assert (expected - logits_of(stock_model(base))).abs().max() > 0.05
        assert_close(logits_of(ours(adapter)), expected)
        glm("export", "--load", adapter, "--merge", "--save", tmp_path / "merged")
        assert_close(logits_of(stock_model(tmp_path / "merged")), expected)
        glm("export", "--load", adapter, "--save", tmp_path / "again")
        assert_close(logits_of(PeftModel.from_pretrained(stock_model(base), tmp_path / "again")), expected)

    return check


SETTINGS = {
    "scales": {
        "target_modules": ATTENTION + MLP,
        "use_rslora": True,
        "rank_pattern": {"layers.1.self_attn.q_proj": 2, "down_proj": 3},
        "alpha_pattern": {"v_proj": 20},
        "init_lora_weights": "gaussian",
    },
    "selection": {
        "target_modules": [*ATTENTION, "qkv"],
        "layers_to_transform": 0,
        "exclude_modules": ["v_proj"],
        "lora_dropout": 0.5,
        "bias": "all",
        "init_lora_weights": "mica",
    },
    "saved modules": {
        "target_modules": ATTENTION + MLP,
        "modules_to_save": ["embed_tokens", "lm_head", "merger", "mlp.gate", "norm"],
        "saving": {"save_embedding_layers": True},
    },
    "convolutions, the router and the head": {
        "target_modules": ["patch_embed.proj", "downsample", "gate", "lm_head"],
        "bias": "lora_only",
        "init_lora_weights": False,
    },
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", SETTINGS)
def test_what_peft_wrote(base, assert_gives, tmp_path, name):
    reference = write_with_peft(stock_model(base), tmp_path / "adapter", **SETTINGS[name])
    assert_gives(tmp_path / "adapter", reference)


PER_EXPERT = {
    "an expression": {"layers": DECODER},
    "uneven": {
        "layers": r".*layers\.1\.mlp\.experts\.[0-5]\.(gate|up)_proj|.*layers\.2\.mlp\.experts\.\d\.(up|down)_proj",
        "target_modules": MLP,
        "ranks": {"up_proj": 3},
        "alphas": {"gate_proj": 20},
        "use_rslora": True,
    },
}


@pytest.mark.parametrize("name", PER_EXPERT)
def test_a_pair_of_factors_for_each_expert(base, assert_gives, tmp_path, name):
    adapter, expected = write_per_expert(base, tmp_path, **PER_EXPERT[name])
    assert_gives(adapter, stock_model(expected))


def test_training_goes_on_from_it(glm, job, base, logits_of, tmp_path):
    saved = {"whole": ["lm_head.weight", PROJECTOR], "modules_to_save": ["lm_head", "merger.proj"]}
    adapter, expected = write_per_expert(base, tmp_path, DECODER, **saved)
    flags, run = [job, "--train-iters", 2, "--load", adapter, "--train-part", "lm_head"], tmp_path / "run"
    assert "lora_dropout" in glm(*flags, "--stop-at-step", 1, "--save", run)
    assert "resuming after step 1" in glm(*flags, "--save", run)
    glm(job, "--train-iters", 1, "--load", expected, "--save", tmp_path / "reference")
    assert steps(run)[0] == pytest.approx(steps(tmp_path / "reference")[0], abs=1e-4)

    before, after = tensors(adapter), tensors(run / "export")
    assert torch.equal(after[PREFIX + PROJECTOR], before[PREFIX + PROJECTOR])
    assert not torch.equal(after[PREFIX + "lm_head.weight"], before[PREFIX + "lm_head.weight"])
    trained = logits_of(PeftModel.from_pretrained(stock_model(base), run / "export"))
    for folder in (run / "export", run / "checkpoints/step-2"):
        assert_close(logits_of(ours(folder)), trained)
    glm("export", "--load", run, "--merge")
    assert_close(logits_of(stock_model(run / "merged")), trained)
    assert "model.language_model.layers.1.mlp.experts.0.up_proj.weight" in changed_tensors(expected, run / "merged")


@pytest.mark.scale
def test_training_goes_on_from_it_on_two_ranks(glm, job, base, tmp_path):
    saved = {"whole": ["lm_head.weight"], "modules_to_save": ["lm_head"]}
    adapter, _ = write_per_expert(base, tmp_path / "per-expert", DECODER, **saved)
    write_with_peft(stock_model(base), tmp_path / "other", **SETTINGS["convolutions, the router and the head"])
    for folder in (adapter, tmp_path / "other"):
        flags, runs = [*job, "--train-iters", 3, "--load", folder], tmp_path / f"runs-{folder.name}"
        glm(flags, "--save", runs / "one")
        glm.on_ranks(2, *([flags, "--ep-size", size, "--save", runs / str(size)] for size in (1, 2)))
        for size in "12":
            assert_same_training(runs / size, runs / "one")


def test_our_own_settings_come_back_unchanged(glm, job, tmp_path):
    glm(job, "--train-iters", 1, "--lora-rank", 2, "--save", tmp_path / "run")
    glm("export", "--load", tmp_path / "run/export", "--save", tmp_path / "again")
    for name in ("adapter_config.json", WEIGHTS):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "run/export" / name).read_bytes()


def test_pissa_is_refused_until_it_is_converted(base, refusal, logits_of, tmp_path):
    settings = LoraConfig(r=4, target_modules=ATTENTION, init_lora_weights="pissa")
    model = PeftModel(stock_model(base), settings)
    settings.init_lora_weights, settings.base_model_name_or_path = True, str(base)
    model.save_pretrained(tmp_path / "initial")
    settings.init_lora_weights = "pissa"
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight *= 1.5
    expected = logits_of(model)
    model.save_pretrained(tmp_path / "pissa")
    assert 'init_lora_weights to "pissa"' in refusal(tmp_path / "pissa")
    model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_close(logits_of(ours(tmp_path / "converted")), expected)


REFUSED = [
    *(("init_lora_weights", name) for name in ("pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga", "new")),
    *((name, True) for name in ("lora_bias", "use_dora", "use_qalora", "of_a_later_peft")),
    *((f"{name}_config", {}) for name in ("velora", "monteclora", "kasa", "arrow")),
    ("megatron_config", {"tensor_model_parallel_size": 2}),
    ("use_bdlora", {"nblocks": 2}),
    ("trainable_token_indices", [0]),
    ("alora_invocation_tokens", [5]),
    ("layer_replication", [[0, 2], [1, 3]]),
    ("task_type", "SEQ_CLS"),
    ("peft_type", "IA3"),
    ("lora_alpha", "many"),
    ("rank_pattern", [2]),
    ("target_modules", ["q_proj"]),
    ("modules_to_save", ["lm_head"]),
]


def test_each_of_pefts_settings_is_accepted_or_refused_by_name(adapter, plain, refusal):
    fields = {field.name for field in dataclasses.fields(LoraConfig)}
    assert fields == {*ANY_VALUE, *SOME_VALUES, *dict(REFUSED)} - {"of_a_later_peft"}
    for key, value in REFUSED:
        shutil.copy(plain / "adapter_config.json", adapter)
        change_settings(adapter, **{key: value})
        assert key in refusal(adapter)


def test_every_verb_refuses(glm, job, chats, adapter, tmp_path):
    change_settings(adapter, use_dora=True)
    for verb in ("train", "eval", "predict", "export", "plan"):
        flags = [*job, "--eval-data-path", chats, "--load", adapter, "--save", tmp_path / verb]
        assert "sets use_dora to true" in glm.refuses(verb, flags)


def test_what_trainers_leave_beside_an_adapter_is_harmless(adapter, plain, base, logits_of):
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "adapter_model.bin"):
        (adapter / name).touch()
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(base / name, adapter)
    change_settings(adapter, of_a_later_peft=False, another=None)
    assert find_source(str(adapter)).processor_folder(Config()) == base
    assert_close(logits_of(ours(adapter)), logits_of(PeftModel.from_pretrained(stock_model(base), plain)))


def test_other_weights_beside_an_adapter(adapter, base, refusal):
    save_file({PROJECTOR: tensors(base)[PROJECTOR]}, adapter / "vit.safetensors")
    assert "holds vit.safetensors beside" in refusal(adapter)
    (adapter / "vit.safetensors").unlink()
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    assert "both a model and an adapter" in refusal(adapter)
    (adapter / "model.safetensors").unlink()
    change_settings(adapter, base_model_name_or_path=str(adapter))
    assert "names itself" in refusal(adapter)


def test_a_base_may_have_an_adapter_beside_it(adapter, plain, base, tmp_path):
    both = shutil.copytree(plain, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    change_settings(adapter, base_model_name_or_path=str(both))
    source = find_source(str(adapter))
    assert (source.folder, source.overlays) == (both, (adapter,))


def test_bin_files(adapter, base, refusal, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    for folder, old, new in (
        (adapter, WEIGHTS, "adapter_model.bin"),
        (model, "model.safetensors", "pytorch_model.bin"),
    ):
        torch.save(tensors(folder), folder / new)
        (folder / old).unlink()
        assert new in (printed := refusal(folder)) and "save_pretrained" in printed


def test_missing_and_strange_factors(base, refusal, tmp_path):
    adapter, _ = write_per_expert(base, tmp_path, DECODER)
    held, layer = tensors(adapter), PREFIX + "model.language_model.layers.1."
    for name in ("mlp.experts.3.up_proj.lora_B", "self_attn.q_proj.lora_A"):
        save_file({key: value for key, value in held.items() if layer + name not in key}, adapter / WEIGHTS)
        assert f"lacks {layer.removeprefix(PREFIX)}{name}" in refusal(adapter)
    save_file(held | {layer + "mlp.experts.8.up_proj.lora_A.weight": torch.zeros(4, 64)}, adapter / WEIGHTS)
    assert "no place for model.language_model.layers.1.mlp.experts.8" in refusal(adapter)
    save_file(held | {layer + "mlp.experts.3.up_proj.lora_B.weight": torch.zeros(32, 1)}, adapter / WEIGHTS)
    assert "is [32, 1], not [32, 4]" in refusal(adapter)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:.*tie_word_embeddings")
def test_embeddings_that_we_do_not_handle(base, refusal, tmp_path):
    write_with_peft(stock_model(base), tmp_path / "lora", target_modules=["embed_tokens", "q_proj"])
    assert "LoRA on an embedding" in refusal(tmp_path / "lora")

    model = stock_model(base)
    model.resize_token_embeddings(model.config.text_config.vocab_size + 2, mean_resizing=False)
    write_with_peft(model, tmp_path / "resized", target_modules=ATTENTION, modules_to_save=["embed_tokens", "lm_head"])
    assert "added tokens or a resized embedding" in refusal(tmp_path / "resized")

    model = stock_model(base)
    model.config.tie_word_embeddings = True
    model.tie_weights()
    model.save_pretrained(tied := shutil.copytree(base, tmp_path / "tied"))
    write_with_peft(stock_model(tied), tmp_path / "saved", target_modules=ATTENTION, modules_to_save=["lm_head"])
    assert "tied weights in modules_to_save" in refusal(tmp_path / "saved")
    write_with_peft(stock_model(tied), tmp_path / "head", target_modules=["lm_head"])
    assert "cannot be merged" in refusal(tmp_path / "head")


def test_added_tokens(glm, job, adapter, base, tmp_path):
    larger = shutil.copytree(base, tmp_path / "larger")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    for folder in (larger, adapter):
        tokenizer.save_pretrained(folder)
    rows = read_json(base / "config.json")["text_config"]["vocab_size"]
    assert f"only {rows} rows, and none for <new>" in glm.refuses(job, "--load", larger, "--save", tmp_path / "run")
    assert "base model's lacks: <new>" in glm.refuses(job, "--load", adapter, "--save", tmp_path / "run")
    assert find_source(str(adapter)).processor_folder(Config(processor_path=str(base))) == base
