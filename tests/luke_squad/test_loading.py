import io
import json
import os
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, RobertaConfig, RobertaForMaskedLM

from tests.helpers import read_json, tensors
from tests.luke_squad import stock
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.data import open_windows
from tunebook.recipes.luke_squad.model.loading import load_model
from tunebook.recipes.luke_squad.model.pretrained import describe_pretrained
from tunebook.sources.models import find_source


def write_tar(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def pickled(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def members(base):
    """The original archive's files: no entity-aware queries, no [MASK2], and a padding id of 0 in the config."""
    weights = {name: value for name, value in tensors(base).items() if "_query" not in name} | {
        "lm_head.bias": torch.ones(3)
    }
    settings = read_json(base / "config.json") | {"bert_model_name": str(base), "pad_token_id": 0}
    titles = [title.replace("[MASK2]", "Unused") for title in read_json(base / "entity_vocab.json")]
    return {
        "metadata.json": json.dumps({"model_config": settings, "max_mention_length": 7}).encode(),
        "pytorch_model.bin": pickled(weights),
        "entity_vocab.tsv": "".join(f"{title}\t9\n" for title in titles).encode(),
    }


def load(path, data, **settings):
    config, source = Config(device="cpu", **settings), find_source(str(path))
    pretrained = describe_pretrained(config, source)
    dataset = open_windows(data, pretrained, config, training=True)
    inputs = stock.inputs(dataset.load(5, 0), pretrained.max_mention_length)
    return load_model(config, source, pretrained, training=True).model.eval(), inputs


@pytest.mark.parametrize("form", ["tar", "nested tar", "folder with jsonl"])
def test_an_archive_starts_as_plain_attention(members, voyages, tmp_path, form):
    if form == "folder with jsonl":
        titles = [line.split("\t")[0] for line in members["entity_vocab.tsv"].decode().splitlines()]
        records = [json.dumps({"id": n, "count": 1, "entities": [[title, "en"]]}) for n, title in enumerate(titles)]
        (tmp_path / "entity_vocab.jsonl").write_text("\n".join(records))
        for name in ("metadata.json", "pytorch_model.bin"):
            (tmp_path / name).write_bytes(members[name])
        path = tmp_path
    else:
        path = write_tar(
            tmp_path / "luke.tar.gz", {"luke/" * (form != "tar") + name: data for name, data in members.items()}
        )

    model, inputs = load(path, voyages)
    assert inputs["entity_position_ids"].shape == (1, 3, 7) and model.config.pad_token_id == 1
    aware = model(**inputs).start_logits
    for layer in model.luke.encoder.layer:
        assert layer.attention.self.use_entity_aware_attention
        layer.attention.self.use_entity_aware_attention = False
    torch.testing.assert_close(model(**inputs).start_logits, aware)


def test_an_archive_trains_and_exports_for_transformers(luke, job, members, tmp_path):
    luke(job, "--load", write_tar(tmp_path / "luke.tar.gz", members), "--save", tmp_path / "run")
    assert not any(
        AutoModelForQuestionAnswering.from_pretrained(tmp_path / "run/export", output_loading_info=True)[1].values()
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/export")
    assert tokenizer.max_mention_length == 7 and tokenizer.entity_vocab["Oslo"] == 5


def test_unsafe_archives_are_refused(luke, job, members, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    cases = {
        "leaves the folder": members | {"../escaped.txt": b"x"},
        "holds more than weights": members | {"pytorch_model.bin": pickled(Payload())},
        "needs metadata.json": {"pytorch_model.bin": b""},
    }
    for cause, content in cases.items():
        assert cause in luke.refuses(
            job, "--load", write_tar(tmp_path / "bad.tar.gz", content), "--save", tmp_path / "run"
        )
    assert not (tmp_path / "ran").exists() and not (tmp_path.parent / "escaped.txt").exists()
    (tmp_path / "cut.tar.gz").write_bytes(write_tar(tmp_path / "whole.tar.gz", members).read_bytes()[:9000])
    assert "not a readable" in luke.refuses(job, "--load", tmp_path / "cut.tar.gz", "--save", tmp_path / "run")


@pytest.fixture(scope="module")
def roberta(roberta_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roberta")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = RobertaConfig(
        **sizes, vocab_size=50265, max_position_embeddings=514, type_vocab_size=1, layer_norm_eps=1e-5
    )
    model = RobertaForMaskedLM(config).eval()
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(roberta_tokenizer).save_pretrained(folder)
    return folder, model


def test_a_warm_start_computes_what_roberta_does(luke, job, roberta, voyages, tmp_path):
    model, inputs = load(roberta[0], voyages)
    torch.testing.assert_close(model.luke(**inputs).last_hidden_state, roberta[1].roberta(**inputs).last_hidden_state)
    printed = luke(job, "--load", roberta[0], "--eval-data-path", voyages, "--save", tmp_path / "run")
    assert "no pretrained entity table: going on without entities" in printed and "no sample reached" not in printed
    luke("eval", "--load", tmp_path / "run", "--eval-data-path", voyages, "--save", tmp_path)
    assert read_json(tmp_path / "nbest.json") == read_json(tmp_path / "run/nbest.json")


def test_a_warm_start_trains_a_new_table(luke, job, roberta, tmp_path):
    (tmp_path / "titles.txt").write_text("Oslo\nLisbon\nNorth Sea\nHamburg\nSydney\n")
    printed = luke(job, "--load", roberta[0], "--entity-vocab", tmp_path / "titles.txt", "--save", tmp_path / "run")
    assert "copies of the word queries" in printed
    assert read_json(tmp_path / "run/parameters.json")["groups"]["entity_table"] == {
        "trainable": 9 * 256,
        "total": 9 * 256,
    }
    assert read_json(tmp_path / "run/export/entity_vocab.json")["Oslo"] == 4
    (tmp_path / "titles.txt").write_text("")
    flags = ["--load", roberta[0], "--entity-vocab", tmp_path / "titles.txt", "--save", tmp_path / "empty"]
    assert "lists no entities" in luke.refuses(job, flags)


def test_a_missing_backbone_weight_is_an_error(luke, job, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "base")
    save_file(
        {name: value for name, value in tensors(base).items() if "1.output.dense" not in name},
        folder / "model.safetensors",
    )
    assert "lacks luke.encoder.layer.1.output.dense.bias" in luke.refuses(
        job, "--load", folder, "--save", tmp_path / "run"
    )
