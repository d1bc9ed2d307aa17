import json

import pytest
import torch
from transformers import DeepseekOcr2ForConditionalGeneration

from tests.helpers import Recipe, noise, write_lines
from tunebook.model.tiny import draw_tiny_weights
from tunebook.recipes.deepseek_ocr2.model.tiny import NAMED_TOKENS, tiny_config, tiny_processor, write_tiny


@pytest.fixture(scope="session")
def ocr():
    return Recipe("deepseek_ocr2")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_tiny(folder)
    return folder


def write_published(folder, dtype):
    """A small checkpoint with the published folder's names, config and side files. Returns the model in it."""
    processor = tiny_processor()
    config = tiny_config(processor)
    config.vision_config.encoder_config.num_attention_heads = 1  # the published heads are 64 wide
    config.vision_config.encoder_config.num_key_value_heads = 1
    torch.manual_seed(0)
    model = DeepseekOcr2ForConditionalGeneration(config).eval()
    draw_tiny_weights(model)
    model.to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    text = config.text_config.to_dict()
    keys = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    keys += ["n_routed_experts", "n_shared_experts", "num_experts_per_tok", "moe_intermediate_size"]
    decoder = {key: text[key] for key in keys} | {"first_k_dense_replace": 1, "use_mla": False, "eos_token_id": 1}
    sam = {"downsample_channels": [32, 1024], "global_attn_indexes": [1], "heads": 1, "layers": 2, "width": 32}
    published = decoder | {
        "model_type": "deepseek_vl_v2",
        "auto_map": {"AutoModel": "modeling_deepseekocr2.DeepseekOCR2ForCausalLM"},
        "language_config": decoder,
        "vision_config": {"image_size": 256, "width": {"qwen2-0-5b": {"dim": 64}, "sam_vit_b": sam}},
    }
    (folder / "config.json").write_text(json.dumps(published))
    processor.tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(NAMED_TOKENS | {"tokenizer_class": "LlamaTokenizerFast"}))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": "DeepseekVLV2Processor"}))
    (folder / "modeling_deepseekocr2.py").write_text("raise SystemExit('the checkpoint code was run')")
    return model


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return folder, write_published(folder, torch.float32)


@pytest.fixture(scope="session")
def published_bf16(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published-bf16")
    write_published(folder, torch.bfloat16)
    return folder


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    """In order and in twos: a tiled page beside a plain one, two plain ones, and a tiled one alone."""
    folder = tmp_path_factory.mktemp("pages")
    sizes = [(400, 200), (100, 90), (80, 120), (60, 60), (150, 300)]
    rows = [
        {"image": noise(folder / f"{n}.png", *size, seed=n).name, "text": f"<td>page {n}</td>" + "é" * n}
        for n, size in enumerate(sizes)
    ]
    return write_lines(folder / "pages.jsonl", rows)


@pytest.fixture(scope="session")
def job(base, pages):
    return [
        *("--load", base, "--data-path", pages, "--train-iters", 4, "--global-batch-size", 2, "--lr", 1e-3),
        *("--weight-decay", 0.1, "--no-shuffle", "--no-balance", "--max-new-tokens", 5, "--no-eval-first"),
    ]
