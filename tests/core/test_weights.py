import json

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2MoeConfig

from tests.helpers import changed_tensors, read_json
from tunebook.core.errors import InputError
from tunebook.settings.common import RunConfig
from tunebook.sources.models import find_run_folder, find_source
from tunebook.vlm.inputs.tokens import byte_tokenizer
from tunebook.weights.export import save_model
from tunebook.weights.load import build_empty, load_weights

CPU = torch.device("cpu")


def moe(**settings):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "vocab_size": 300}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    return Qwen2MoeConfig(**sizes | settings, **heads, num_experts=3, num_experts_per_tok=2)


@pytest.mark.parametrize("tied", [False, True])
def test_saving_in_shards_with_side_files(tmp_path, tied):
    model, source, folder = (
        AutoModelForCausalLM.from_config(moe(tie_word_embeddings=tied)),
        tmp_path / "source",
        tmp_path / "saved",
    )
    model.save_pretrained(source)
    (source / "assets").mkdir()
    side_files = {
        "generation_config.json": '{"eos_token_id": [5, 6]}',
        "chat_template.jinja": "x",
        "assets/a.bin": "a",
        "NOTICE": "n",
    }
    for name, text in (side_files | {"unasked.bin": "u"}).items():
        (source / name).write_text(text)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(["<s>"]))
    save_model(
        model,
        folder,
        processor=tokenizer,
        source=source,
        extra_files=["assets", "NOTICE"],
        args={"a": 1},
        max_shard_bytes=20_000,
    )

    assert not changed_tensors(source, folder)
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 1 and all(
        len(data := shard.read_bytes()) - 8 - int.from_bytes(data[:8], "little") <= 20_000 for shard in shards
    )
    assert {name: (folder / name).read_text() for name in side_files} == side_files
    assert read_json(folder / "args.json") == {"a": 1} and not (folder / "unasked.bin").exists()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), model.state_dict())
    assert PreTrainedTokenizerFast.from_pretrained(folder).get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("original_format", [False, True])
def test_loading_from_the_meta_device_gives_the_same_logits(tmp_path, tied, original_format):
    model = AutoModelForCausalLM.from_config(moe(tie_word_embeddings=tied, initializer_range=0.5))
    model.save_pretrained(tmp_path, max_shard_size="10KB", save_original_format=original_format)
    empty = build_empty(AutoModelForCausalLM.from_config, model.config)
    assert load_weights(empty, find_source(str(tmp_path)), CPU, RunConfig()) == set()
    ids = torch.arange(40)[None]
    assert torch.equal(empty(ids).logits, model(ids).logits)
    assert (empty.lm_head.weight is empty.model.embed_tokens.weight) == tied


def test_a_wrong_shape_or_a_cut_file_is_named(tmp_path):
    AutoModelForCausalLM.from_config(moe()).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"has the shape \[300, 16\], but the config asks for \[301, 16\]"):
        load_weights(
            build_empty(AutoModelForCausalLM.from_config, moe(vocab_size=301)),
            find_source(str(tmp_path)),
            CPU,
            RunConfig(),
        )
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"model\.safetensors is missing or damaged"):
        load_weights(build_empty(AutoModelForCausalLM.from_config, moe()), find_source(str(tmp_path)), CPU, RunConfig())


def test_a_run_is_found_from_adapters_first(tmp_path):
    model, bare, adapter = (tmp_path / name for name in ("model", "bare", "adapter"))
    for folder in (model, bare, adapter):
        folder.mkdir()
    for folder in (model, adapter):
        (folder / "args.json").write_text("{}")
    assert find_run_folder(model, [bare, adapter]) == adapter
    assert find_run_folder(model, [bare]) == model
    assert find_run_folder(bare) is None and find_run_folder("org/hub-id") is None


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "checkpoint.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        find_source(str(tmp_path))
