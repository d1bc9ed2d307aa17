"""A 4-bit base computes what the stock model does with the weights that bitsandbytes gives back."""

import json
import shutil
import sys

import fsspec
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file

from tests.adapters import stock_model, write_dequantised, write_with_peft
from tests.glm4v_moe import stock
from tests.glm4v_moe.opened import conversations
from tests.helpers import assert_same_training, figures, predictions, read_json, read_lines, tensors
from tunebook.model import nf4
from tunebook.model.experts import to_file_layout
from tunebook.recipes.glm4v_moe.config import Config
from tunebook.recipes.glm4v_moe.model.parts import load_model
from tunebook.sources.models import find_source
from tunebook.vlm import next_token_loss
from tunebook.vlm.kernels import routed
from tunebook.weights import load

QLORA = ["--quantize", "nf4", "--lora-rank", 3]
MESHES = {
    "experts": ["--ep-size", 2, "--recompute"],
    "sharded": ["--ep-size", 1, "--frozen-weights", "sharded", "--recompute"],
    "offload": ["--cpu-offload", "--ep-size", 2],
}
if torch.__version__ < "2.12":  # Its FSDP2 takes no bytes.
    MESHES = {"experts": MESHES["experts"]}


@pytest.fixture(scope="module")
def dequantised(base, tmp_path_factory):
    return write_dequantised(base, tmp_path_factory.mktemp("dequantised") / "base")


@pytest.mark.parametrize(("recompute", "at_once"), [(False, 1), (True, 3 * 64 * 64)])
def test_loss_and_gradients_equal_pefts_on_the_dequantised_weights(
    base, dequantised, chats, tmp_path, monkeypatch, recompute, at_once
):
    monkeypatch.setattr(routed, "DECODED_AT_ONCE_ON_CPU", at_once)
    monkeypatch.setattr(load, "BLOCKS_AT_ONCE", 7)  # across the borders of the matrices on disk
    targets = {"target_modules": r".*language.*\.[qo]_proj", "target_parameters": ["gate_up_proj", "experts.down_proj"]}
    reference = write_with_peft(stock_model(dequantised), tmp_path, **targets)
    described = read_json(tmp_path / "adapter_config.json") | {"base_model_name_or_path": str(base)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(described))
    processor = stock.load(base)[1]
    results = stock.losses(reference, processor, read_lines(chats)[:3], chats.parent)
    count = sum(count for _, count in results)
    (expected := sum(loss * count for loss, count in results) / count).backward()

    config = Config(device="cpu", quantize="nf4", recompute=recompute)
    model = load_model(config, find_source(str(tmp_path)), training=True).model.train()
    samples = [conversations(chats, processor, config).load(index, 0) for index in range(3)]
    (loss := next_token_loss(model, samples, torch.float32) / count).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    for name, weight in reference.base_model.model.named_parameters():
        if weight.requires_grad:
            found = model.get_parameter(name).grad
            torch.testing.assert_close(
                to_file_layout(found) if found.ndim == 3 else found, weight.grad, atol=1e-5, rtol=0
            )


@pytest.mark.parametrize("kernels", [nf4.WITH_KERNELS, ()], ids=["kernel", "plain torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_values_are_those_of_bitsandbytes_in_a_sixth_of_the_bytes(base, tmp_path, monkeypatch, dtype, kernels):
    monkeypatch.setattr(nf4, "WITH_KERNELS", kernels)
    expected = stock_model(write_dequantised(base, tmp_path / "base", dtype))
    config = Config(device="cpu", quantize="nf4", dtype=str(dtype).removeprefix("torch."))
    model = load_model(config, find_source(str(base)), training=False).model
    quantised = nf4.quantized_weights(model)
    assert quantised.keys() == {
        name for name, w in expected.named_parameters() if w.ndim > 1 and "language" in name and "_proj" in name
    }
    for name, weight in quantised.items():
        assert torch.equal(nf4.decode(weight.codes, weight.scales, weight.shape).float(), expected.get_parameter(name))
        assert weight.codes.nbytes + weight.scales.nbytes < 4 * weight.shape.numel() / 6


@pytest.fixture(scope="module")
def runs(glm, job, chats, dequantised, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("runs"), [*job, "--eval-data-path", chats, "--no-eval-first"]
    glm(flags, "--load", dequantised, "--lora-rank", 3, "--save", folder / "plain")
    glm(flags, QLORA, "--save", folder / "one")
    glm.on_ranks(
        2,
        *([flags, QLORA, mesh, "--save", folder / name] for name, mesh in MESHES.items()),
        [flags, QLORA, "--stop-at-step", 2, "--save", folder / "resumed"],
    )
    glm(flags, QLORA, "--save", folder / "resumed")
    return folder


@pytest.mark.parametrize("name", ["one", *MESHES, "resumed"])
def test_a_run_trains_and_generates_as_on_the_dequantised_weights(runs, name):
    assert_same_training(runs / name, runs / "plain", tolerance=1e-5)
    assert predictions(runs / name) == predictions(runs / "plain")
    assert read_json(runs / name / "parameters.json") == read_json(runs / "plain/parameters.json")


@pytest.mark.scale
def test_four_ranks_shard_each_ranks_experts_again_and_in_half_precision(glm, job, runs, tmp_path):
    mesh = [*job, *QLORA, "--ep-size", 2, "--frozen-weights", "sharded"]
    glm.on_ranks(4, [mesh, "--save", tmp_path / "fp32"], [mesh, "--dtype", "bf16", "--save", tmp_path / "bf16"])
    assert_same_training(tmp_path / "fp32", runs / "plain")
    assert_same_training(tmp_path / "bf16", runs / "plain", tolerance=0.05)


def test_the_adapter_merges_into_the_original_weights(glm, job, base, runs, tmp_path):
    glm("export", "--load", runs / "one", "--merge", "--save", tmp_path / "later")
    glm(job, QLORA, "--merge", "--save", tmp_path / "run")
    expected = PeftModel.from_pretrained(stock_model(base), runs / "one/export").merge_and_unload().state_dict()
    for folder in ("later", "run/export"):
        torch.testing.assert_close(stock_model(tmp_path / folder).state_dict(), expected, atol=1e-6, rtol=0)


def test_an_adapter_keeps_its_base_in_4_bits_and_a_merged_model_does_not(glm, job, chats, runs, tmp_path):
    def loss(name, *flags):
        glm("eval", "--eval-data-path", chats, *flags, "--save", tmp_path / name)
        return read_json(tmp_path / name / "eval.json")["loss"]

    glm("export", "--load", runs / "one", "--merge", "--save", tmp_path / "model")
    assert loss("adapter", "--load", runs / "one") == pytest.approx(read_json(runs / "one/eval.json")["loss"], abs=1e-6)
    whole = loss("whole", "--load", runs / "one", "--quantize", "none")
    assert loss("merged", "--load", tmp_path / "model") == pytest.approx(whole, abs=1e-5)
    glm(job, QLORA, "--merge", "--save", tmp_path / "run")
    assert loss("merged by the run", "--load", tmp_path / "run") == pytest.approx(whole, abs=1e-5)
    assert abs(whole - read_json(runs / "one/eval.json")["loss"]) > 1e-3


def test_what_trains_or_has_trained_stays_whole(glm, job, base, chats, tmp_path):
    glm(job, QLORA, "--train-part", "layers.1.mlp.experts.down", "--eval-data-path", chats, "--save", tmp_path / "run")
    assert any(name.endswith("base_layer.down_proj") for name in tensors(tmp_path / "run/export"))
    glm("eval", "--load", tmp_path / "run", "--eval-data-path", chats, "--save", tmp_path / "eval")
    assert figures(tmp_path / "eval") == pytest.approx(figures(tmp_path / "run"), abs=1e-6)


def test_what_cannot_work_is_refused(glm, job, base, runs, tmp_path, monkeypatch):
    assert "needs --lora-rank" in glm.refuses(job, "--quantize", "nf4", "--save", tmp_path / "full")
    run = shutil.copytree(runs / "one", tmp_path / "one")
    assert '--quantize stays "nf4"' in glm(job, "--lora-rank", 3, "--save", run)

    name, folder = (
        "model.language_model.layers.1.mlp.experts.3.up_proj.weight",
        shutil.copytree(base, tmp_path / "base"),
    )
    flags = [*job, *QLORA, "--load", folder, "--init-strategy", "zero"]
    save_file(tensors(base) | {name: tensors(base)[name] * torch.nan}, folder / "model.safetensors")
    assert "NaN" in glm.refuses(flags, "--save", tmp_path / "nan")
    save_file({key: value for key, value in tensors(base).items() if key != name}, folder / "model.safetensors")
    assert "cannot be quantised" in glm.refuses(flags, "--save", tmp_path / "missing")

    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "pip install bitsandbytes" in glm.refuses(job, QLORA, "--save", tmp_path / "bare")


def test_an_accelerator_follows_the_cpu_in_4_bits(glm, job, dequantised, accelerator, tmp_path):
    glm(job, "--load", dequantised, "--lora-rank", 3, "--save", tmp_path / "plain")
    for dtype, tolerance in (("fp32", 2e-3), ("bf16", 0.1)):
        glm(job, QLORA, "--device", f"{accelerator}:0", "--dtype", dtype, "--save", tmp_path / dtype)
        assert_same_training(tmp_path / dtype, tmp_path / "plain", tolerance)


UNTRAINABLE = {
    "is quantised (fp8)": {"model_type": "glm4v_moe", "quantization_config": {"quant_method": "fp8"}},
    "is quantised (awq)": {"model_type": "glm4v", "text_config": {"quantization_config": {"quant_method": "awq"}}},
    "of type qwen3_vl": {"model_type": "qwen3_vl"},
}


@pytest.mark.parametrize("cause", UNTRAINABLE)
@pytest.mark.parametrize("way", ["hub", "adapter", "--load", "--checkpoint-url"])
def test_a_checkpoint_is_refused_before_its_weights_download(glm, chats, hub, tmp_path, monkeypatch, cause, way):
    files = {"config.json": json.dumps(UNTRAINABLE[cause]).encode(), "model.safetensors": b"0"}
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
    hub.models["some/model"] = {"main": files}
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{name}": content for name, content in files.items()})
    (adapter := tmp_path / "adapter").mkdir()
    described = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": "some/model"}
    (adapter / "adapter_config.json").write_text(json.dumps(described))
    save_file({"a": torch.ones(1)}, adapter / "adapter_model.safetensors")

    model = {"hub": ["--load", "some/model"], "adapter": ["--load", adapter]}.get(
        way, [way, f"memory://{tmp_path.name}"]
    )
    assert cause in glm.refuses("--config", "lora", model, "--data-path", chats, "--save", tmp_path / "run")
    assert not [*tmp_path.rglob("model.safetensors")]


def test_a_remote_adapter_is_judged_by_its_base_and_not_by_a_config_beside_it(glm, chats, runs, tmp_path):
    files = {path.name: path.read_bytes() for path in (runs / "one/export").glob("adapter_*")}
    files["config.json"] = json.dumps(UNTRAINABLE["is quantised (fp8)"]).encode()
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{name}": content for name, content in files.items()})
    glm(
        "eval",
        "--load",
        f"memory://{tmp_path.name}",
        "--quantize",
        "nf4",
        "--eval-data-path",
        chats,
        "--thinking",
        "--max-new-tokens",
        1,
        "--save",
        tmp_path,
    )
    assert read_json(tmp_path / "eval.json")["loss"] == pytest.approx(
        read_json(runs / "one/eval.json")["loss"], abs=1e-6
    )
