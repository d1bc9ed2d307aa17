import shutil

import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, models
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.helpers import changed_tensors, read_json, tensors
from tunebook.core.layout import published_layout
from tunebook.model.parameters import count_parameters
from tunebook.recipes.deepseek_ocr2 import trainer
from tunebook.recipes.deepseek_ocr2.config import Config
from tunebook.recipes.deepseek_ocr2.data import open_splits
from tunebook.recipes.deepseek_ocr2.freeze import GROUPS
from tunebook.recipes.deepseek_ocr2.model.parts import build_model, load_model
from tunebook.recipes.deepseek_ocr2.model.source import load_processor
from tunebook.recipes.deepseek_ocr2.model.tiny import NAMED_TOKENS
from tunebook.sources.models import Source, find_source
from tunebook.weights.layout import base_tensors

CONFIG = Config(device="cpu")


def test_the_real_config(real_data):
    folder = real_data / "model_meta/DeepSeek-OCR-2"
    model, _ = build_model(CONFIG, Source("real", folder), 128815)
    assert count_parameters(model, GROUPS)["total"] == 3_389_119_360
    encoder = model.model.vision_tower.vision_encoder
    assert encoder.config.rope_parameters["rope_theta"] == 1e6
    torch.testing.assert_close(encoder.rotary_emb.inv_freq, 1e6 ** -(torch.arange(32) / 32))
    names = [piece.name for pieces in published_layout(model, base_tensors(model)).values() for piece in pieces]
    assert len(names) == 2707 and set(names) == read_json(folder / "model.safetensors.index.json")["weight_map"].keys()


def test_the_real_tokenizer_config_supplies_the_added_tokens(real_data, tmp_path):
    folder = shutil.copytree(real_data / "model_meta/DeepSeek-OCR-2", tmp_path / "real", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    pieces = [*NAMED_TOKENS.values(), *map(str, range(128_000 - 3))]
    Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [])).save(str(folder / "tokenizer.json"))
    processor = load_processor(CONFIG, Source("real", folder))
    assert processor.image_token_id == 128815 and processor.image_processor.tile_size == 768
    assert processor.tokenizer("<td> a", add_special_tokens=False)["input_ids"][0] == 128821


def reload(folder):
    source = find_source(str(folder))
    return load_model(CONFIG, source, load_processor(CONFIG, source), training=False).model.eval()


@pytest.fixture(scope="module")
def logits_of(published, pages):
    processor = load_processor(CONFIG, find_source(str(published[0])))
    sample = open_splits(Config(data_path=pages), processor)[0].load(0, 0)
    inputs = sample.media | {"input_ids": sample.input_ids[None]}
    return lambda model: model(**inputs).logits.detach()


def test_the_translation_computes_what_was_saved(published, logits_of):
    torch.testing.assert_close(logits_of(reload(published[0])), logits_of(published[1]))


@pytest.mark.parametrize("lora", [0, 4])
def test_load_train_export_reload(ocr, job, published, logits_of, tmp_path, monkeypatch, lora):
    folder, run, kept = published[0], tmp_path / "run", []
    monkeypatch.setattr(
        trainer, "load_model", lambda *args, **kwargs: kept.append(load_model(*args, **kwargs)) or kept[0]
    )
    ocr(job, "--load", folder, "--lora-rank", lora, "--lr", 1e-2, "--save", run)
    trained = logits_of(kept[0].model.eval())
    assert (trained - logits_of(published[1])).abs().max() > 0.5

    ocr("export", "--load", run, "--merge")
    ocr("export", "--load", run, "--merge", "--export-format", "transformers", "--save", tmp_path / "converted")
    converted, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "converted", output_loading_info=True)
    assert not any(report.values()) and AutoProcessor.from_pretrained(tmp_path / "converted").image_token_id == 3
    for model in (reload(run / "export"), reload(run / "merged"), reload(tmp_path / "converted"), converted):
        torch.testing.assert_close(logits_of(model), trained, atol=1e-4, rtol=0)

    assert "model.layers.1.mlp.experts.3.up_proj.weight" in changed_tensors(folder, run / "merged")
    for file in folder.iterdir():
        carries_the_run = file.name.startswith(("tokenizer", "special_tokens", "generation_config"))
        if file.suffix != ".safetensors":
            assert file.read_bytes() == (run / "merged" / file.name).read_bytes() or carries_the_run
    if lora:
        assert all("lora_" in name and "vision" not in name and "qwen2" not in name for name in tensors(run / "export"))
        ocr("export", "--load", folder, "--export-format", "transformers", "--save", tmp_path / "base")
        adapted = PeftModel.from_pretrained(
            AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), run / "export"
        )
        torch.testing.assert_close(logits_of(adapted), trained, atol=1e-4, rtol=0)


def test_bf16_stays_bf16(ocr, job, published_bf16, tmp_path):
    ocr(job, "--load", published_bf16, "--dtype", "bf16", "--freeze-tokenizer", "--train-iters", 2, "--save", tmp_path)
    changed = changed_tensors(published_bf16, tmp_path / "export")
    assert "model.view_seperator" in changed and not any("sam_model" in name for name in changed)


@pytest.mark.scale
def test_plan_of_the_real_config(ocr, real_data, tmp_path):
    flags = ["plan", "--load", real_data / "model_meta/DeepSeek-OCR-2", "--device", "cuda", "--save", tmp_path]
    assert "does not fit" in ocr(flags, "--world-size", 1, "--device-memory-gib", 40)
    plan = read_json(tmp_path / "plan.json")
    assert plan["bytes_per_device"]["weights"] == 4 * plan["trainable"] == 4 * 3_389_119_360
    assert "This fits" in ocr(flags, "--world-size", 1, "--device-memory-gib", 40, "--lora-rank", 8)
