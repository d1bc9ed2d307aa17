"""Plain encoders and mLUKE, as small checkpoints in the published layouts."""

import io
import json
import string

import pytest
import sentencepiece
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForQuestionAnswering,
    AutoTokenizer,
    BertTokenizer,
    LukeConfig,
    LukeModel,
)

import tunebook
from tests.helpers import assert_same_training, read_json, read_lines, write_lines
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.data import open_windows
from tunebook.recipes.luke_squad.inputs.entities import Linker, parse_vocabulary
from tunebook.recipes.luke_squad.model.loading import load_model
from tunebook.recipes.luke_squad.model.pretrained import describe_pretrained
from tunebook.sources import find_source

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
LIKE_ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1, "pad_token_id": 1}
ENTITIES = {"[MASK]": 0, "[UNK]": 1, "[PAD]": 2, "en:Oslo": 3, "de:Oslo": 3, "en:Gift": 4, "de:Gift": 5, "[MASK2]": 6}


@pytest.fixture(scope="module")
def pieces(voyages):
    """A SentencePiece model. XLM-R's ids are one higher than its own."""
    lines = [*voyages.read_text().split("."), string.printable, "".join(map(chr, range(0x4E00, 0x4F00)))]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=400, character_coverage=1, minloglevel=2
    )
    return model.getvalue()


@pytest.fixture(scope="module", params=["bert", "distilbert", "xlm-roberta", "roberta"])
def encoder(request, pieces, base, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("encoder")
    if kind == "xlm-roberta":
        (folder / "sentencepiece.bpe.model").write_bytes(pieces)
    elif kind == "roberta":
        (folder / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes())
    else:
        letters = [*map(chr, range(33, 200))]
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
        BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32} if kind == "distilbert" else SIZES
    config = AutoConfig.for_model(kind, vocab_size=2000, **sizes, **(LIKE_ROBERTA if "roberta" in kind else {}))
    AutoModel.from_config(config).save_pretrained(folder)
    return folder


def opened(folder, data, **settings):
    config, source = Config(device="cpu", **settings), find_source(str(folder))
    pretrained = describe_pretrained(config, source)
    return open_windows(data, pretrained, config, training=True), load_model(config, source, pretrained, training=True)


def test_a_batch_gives_what_the_stock_tokenizer_and_model_give_for_each_question(encoder, voyages):
    dataset, loaded = opened(encoder, voyages, plain=True)
    tokenizer, windows = AutoTokenizer.from_pretrained(encoder), [dataset.load(index, 0) for index in (0, 5, 10)]
    logits = loaded.span_logits().eval()(dataset.collate(windows, torch.device("cpu"))[0])
    assert len({window.tokens for window in windows}) > 1
    for row, window in enumerate(windows):
        question = dataset.records[window.question]
        inputs = tokenizer(question.text, question.context, return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == window.input_ids.tolist()
        assert dataset.cost(window.index) == window.tokens
        stock = loaded.model(**inputs)
        torch.testing.assert_close(logits[:, row, : window.tokens], torch.cat([stock.start_logits, stock.end_logits]))
        assert logits[:, row, window.tokens :].isneginf().all()


def test_an_encoder_trains_resumes_and_exports_as_itself(luke, job, encoder, voyages, tmp_path):
    kind = read_json(encoder / "config.json")["model_type"]
    flags = [
        *job[2:],
        "--load",
        encoder,
        "--eval-data-path",
        voyages,
        "--no-eval-first",
        *["--plain"] * (kind == "roberta"),
    ]
    printed = luke(flags, "--max-answer-length", 60, "--save", tmp_path / "run")
    assert printed.count("warning") == printed.count("row(s) are trained on") == 1
    other = [*flags, "--micro-batch-size", 2, "--recompute", "--save", tmp_path / "other"]
    luke(other, "--stop-at-step", 2)
    luke(other)
    assert_same_training(tmp_path / "run", tmp_path / "other")

    model, report = AutoModelForQuestionAnswering.from_pretrained(tmp_path / "run/export", output_loading_info=True)
    assert model.config.model_type == kind and not any(report.values())
    first = read_lines(tmp_path / "run/predictions.jsonl")[0]
    context = read_json(voyages)["data"][0]["paragraphs"][0]["context"]
    assert tunebook.load(tmp_path / "run").predict(first["question"], context)["prediction"] == first["prediction"]
    luke("export", "--load", tmp_path / "run", "--save", tmp_path / "again")
    assert read_json(tmp_path / "again/config.json")["model_type"] == kind


def test_special_tokens_in_the_text_stay_text(encoder, tmp_path):
    row = {"question": "Is <s> or [CLS] first?", "context": "After </s> and [SEP] comes <pad>.", "answer": "comes"}
    write_lines(tmp_path / "a.jsonl", [row])
    window, tokenizer = (
        opened(encoder, tmp_path / "a.jsonl", plain=True)[0].load(0, 0),
        AutoTokenizer.from_pretrained(encoder),
    )
    special = {tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id}
    assert sum(token in special for token in window.input_ids) == tokenizer.num_special_tokens_to_add(pair=True)


@pytest.fixture(scope="module")
def mluke(pieces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mluke")
    config = LukeConfig(**SIZES, **LIKE_ROBERTA, vocab_size=404, entity_vocab_size=7, entity_emb_size=8)
    LukeModel(config).save_pretrained(folder)
    (folder / "sentencepiece.bpe.model").write_bytes(pieces)
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "MLukeTokenizer",
            "additional_special_tokens": ["<ent>", "<ent2>"],
        },
        "added_tokens.json": {"<ent>": 402, "<ent2>": 403},
        "entity_vocab.json": ENTITIES,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def test_mluke_reads_its_own_ids_and_titles_before_and_after_the_export(luke, job, mluke, pieces, tmp_path):
    question, context = "Where is it?", "The Gift is in Oslo."
    write_lines(data := tmp_path / "a.jsonl", [{"question": question, "context": context, "answer": "Oslo"}])
    luke(job, "--load", mluke, "--language", "de", "--save", tmp_path / "run")
    asked, passage = (
        [n + 1 for n in sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(text)]
        for text in (question, context)
    )
    ids = [0, *asked, 2, 2, *passage, 2]
    for folder in (mluke, tmp_path / "run/export"):
        for language, entities in ((None, [4, 3]), ("de", [5, 3])):
            window = opened(folder, data, language=language)[0].load(0, 0)
            assert window.input_ids.tolist() == ids and window.entities[:, 2].tolist() == entities
    stock = AutoTokenizer.from_pretrained(tmp_path / "run/export")
    assert stock(question, context)["input_ids"] == ids
    assert stock(context, entities=["de:Gift"], entity_spans=[(4, 8)])["entity_ids"] == [5]
    printed = luke.refuses(
        "eval", "--load", tmp_path / "run", "--eval-data-path", data, "--language", "fr", "--save", tmp_path / "fr"
    )
    assert "no entity titles in fr, only in de, en" in printed


def test_a_multilingual_archive_keeps_equal_titles_of_two_languages_apart():
    entities = [[["[MASK]", None]], [["Gift", "en"], ["Geschenk", "de"]], [["Poison", "en"], ["Gift", "de"]]]
    text = "\n".join(json.dumps({"id": number, "entities": own}) for number, own in enumerate(entities))
    vocabulary = parse_vocabulary(text, "entity_vocab.jsonl")
    assert [Linker(vocabulary, None, code).link("Gift", "", None) for code in ("en", "de")] == [
        [(0, 4, 1)],
        [(0, 4, 2)],
    ]


def test_a_title_is_not_found_inside_a_hindi_word():
    assert Linker({"भारत": 4}, None).link("भारतीय भारत।", "", None) == [(7, 11, 4)]


def test_flags_for_another_kind_of_model_are_refused(luke, job, tmp_path):
    assert "--no-entities runs it without" in luke.refuses(job, "--plain", "--save", tmp_path)
    assert "two small letters" in luke.refuses(job, "--language", "Chinese", "--save", tmp_path)
