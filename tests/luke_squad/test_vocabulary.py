import json
import shutil

from transformers import AutoTokenizer

from tests.helpers import read_json
from tunebook.recipes.luke_squad.config import Config
from tunebook.recipes.luke_squad.model.pretrained import describe_pretrained
from tunebook.sources import find_source


def test_a_tokenizer_larger_than_the_embedding(luke, job, base, tmp_path):
    larger = shutil.copytree(base, tmp_path / "larger")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(larger)
    assert "none for <new>" in luke.refuses(job, "--load", larger, "--save", tmp_path / "run")


def test_the_tokens_for_entities_need_no_embedding(base, tmp_path):
    """As in the export of a model that started from RoBERTa."""
    folder = shutil.copytree(base, tmp_path / "smaller")
    rows = AutoTokenizer.from_pretrained(base).backend_tokenizer.get_vocab_size(with_added_tokens=False)
    (folder / "config.json").write_text(json.dumps(read_json(base / "config.json") | {"vocab_size": rows}))
    assert len(describe_pretrained(Config(), find_source(str(folder))).tokenizer) > rows
