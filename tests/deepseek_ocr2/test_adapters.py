"""Adapters that other tools wrote. This model's layers have other names in the published folder than in memory."""

import shutil

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from tests.adapters import assert_close, stock_model, write_per_expert, write_with_peft
from tunebook.recipes.deepseek_ocr2.config import Config
from tunebook.recipes.deepseek_ocr2.data import open_splits
from tunebook.recipes.deepseek_ocr2.model.parts import load_model
from tunebook.recipes.deepseek_ocr2.model.source import load_processor
from tunebook.sources import find_source

CONFIG = Config(device="cpu")


def ours(folder):
    source = find_source(str(folder))
    return load_model(CONFIG, source, load_processor(CONFIG, source), training=False).model.eval()


def scorer(folder, pages):
    processor = load_processor(CONFIG, find_source(str(folder)))
    sample = open_splits(Config(device="cpu", data_path=pages), processor)[0].load(1, 0)
    return torch.no_grad()(lambda model: model(**sample.media, input_ids=sample.input_ids[None]).logits)


def test_an_adapter_trained_with_the_published_code(ocr, published, pages, tmp_path):
    base, logits_of = published[0], scorer(published[0], pages)
    adapter, by_hand = write_per_expert(
        base,
        tmp_path,
        r"model\.(layers|qwen2_model)\..*\.(q_proj|gate_proj|up_proj|down_proj)|model\.sam_model\..*\.qkv",
        ranks={"q_proj": 2},
        whole=["model.embed_tokens.weight", "model.projector.layers.weight", "model.projector.layers.bias"],
        modules_to_save=["embed_tokens", "projector"],
    )
    for name, folder in {"base": base, "by-hand": by_hand, "merged": adapter}.items():
        ocr("export", "--load", folder, "--merge", "--export-format", "transformers", "--save", tmp_path / name)
    expected = logits_of(stock_model(tmp_path / "by-hand"))
    assert (expected - logits_of(published[1])).abs().max() > 0.5

    ocr("export", "--load", adapter, "--save", tmp_path / "again")
    in_peft = PeftModel.from_pretrained(stock_model(tmp_path / "base"), tmp_path / "again")
    for model in (ours(adapter), stock_model(tmp_path / "merged"), in_peft, ours(tmp_path / "again")):
        assert_close(logits_of(model), expected)


def test_an_adapter_trained_with_transformers_class(base, pages, tmp_path):
    targets = {"target_modules": ["q_proj", "qkv"], "target_parameters": ["experts.down_proj"]}
    saved = ["lm_head", "multi_modal_projector"]
    reference = write_with_peft(stock_model(base), tmp_path, **targets, modules_to_save=saved)
    logits_of = scorer(base, pages)
    assert_close(logits_of(ours(tmp_path)), logits_of(reference))


def test_a_tokenizer_larger_than_the_embedding(ocr, job, base, tmp_path):
    larger = shutil.copytree(base, tmp_path / "larger")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(larger)
    assert "none for <new>" in ocr.refuses(job, "--processor-path", larger, "--save", tmp_path / "run")
