"""Receipts, questions and photos: real ones from $TUNEBOOK_TEST_DATA, else generated ones of like size."""

import json
import os
import random
import string
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from tokenizers import Tokenizer, trainers

from tunebook.vlm.inputs.tokens import byte_tokenizer

Row = dict[str, Any]


def real_data() -> Path | None:
    return Path(name).resolve() if (name := os.environ.get("TUNEBOOK_TEST_DATA")) else None


def required_data() -> Path:
    if not (root := real_data()):
        raise SystemExit("this benchmark needs the real data in $TUNEBOOK_TEST_DATA")
    return root


@contextmanager
def inputs_folder(kept: Path | None, workload: str) -> Iterator[Path]:
    """A temporary folder, or the one to keep. That must be empty or this workload's, since files get overwritten."""
    if kept is None:
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
        return
    kept.mkdir(parents=True, exist_ok=True)
    mark = kept / f"inputs-of-{workload}"
    if any(kept.iterdir()) and not mark.exists():
        raise SystemExit(f"{kept} holds something other than the inputs of {workload}")
    mark.touch()
    yield kept.resolve()


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _choose(rows: list[Row], count: int) -> list[Row]:
    return list(islice(cycle(random.Random(0).sample(rows, len(rows))), count))


def _words(draw: random.Random, count: int) -> list[str]:
    """From a vocabulary of 2,000, a tenth of them names."""
    spellings = [random.Random(draw.randrange(2000)) for _ in range(count)]
    words = ["".join(each.choices(string.ascii_lowercase, k=each.randint(2, 8))) for each in spellings]
    return [word.title() if each.random() < 0.1 else word for word, each in zip(words, spellings, strict=True)]


def _picture(path: Path, size: tuple[int, int], text: str) -> str:
    image = Image.effect_noise(size, 8).convert("RGB")
    ImageDraw.Draw(image).text((10, 10), text, fill="black")
    image.save(path)
    return str(path)


def receipts(count: int, folder: Path) -> list[Row]:
    """Rows of `image` and `text`."""
    if root := real_data():
        rows = read_rows(root / "ocr/sroie/pages_train.jsonl")
        return _choose([row | {"image": str(root / "ocr/sroie" / row["image"])} for row in rows], count)
    draw = random.Random(0)
    texts = ["\n".join(" ".join(_words(draw, 2)) for _ in range(draw.randint(30, 80))) for _ in range(count)]
    return [
        {"image": _picture(folder / f"receipt-{n}.jpg", (620, draw.randint(900, 1800)), text), "text": text}
        for n, text in enumerate(texts)
    ]


def receipt_lines(count: int, folder: Path) -> list[Row]:
    """Rows of `image` and `text`."""
    if root := real_data():
        rows = read_rows(root / "ocr/sroie/lines_train.jsonl")
        return _choose([row | {"image": str(root / "ocr/sroie" / row["image"])} for row in rows], count)
    draw = random.Random(0)
    texts = [" ".join(_words(draw, draw.randint(1, 5))) for _ in range(count)]
    return [
        {"image": _picture(folder / f"line-{n}.png", (20 + 6 * len(text), 32), text), "text": text}
        for n, text in enumerate(texts)
    ]


def photos(count: int, folder: Path) -> list[Row]:
    """Rows of `image` and `label`."""
    if root := real_data():
        paths = sorted(root.glob("images/clothing10/train/*/*.jpg"))
        return _choose([{"image": str(path), "label": path.parent.name} for path in paths], count)
    labels = list(islice(cycle("abcdefghij"), count))
    return [{"image": _picture(folder / f"{n}.jpg", (256, 341), name), "label": name} for n, name in enumerate(labels)]


def questions(count: int) -> list[Row]:
    """Hugging Face's flat rows of SQuAD."""
    if root := real_data():
        articles = json.loads((root / "squad/train-v1.1-first44.json").read_text(encoding="utf-8"))["data"]
        found = [(part["context"], qa) for article in articles for part in article["paragraphs"] for qa in part["qas"]]
        return _choose([{"context": context, **qa} for context, qa in found], count)
    draw = random.Random(0)
    passages = [_words(draw, min(450, int(draw.lognormvariate(4.9, 0.4)))) for _ in range(count)]
    return [
        {
            "id": str(number),
            "context": " ".join(words),
            "question": " ".join(_words(draw, 11)) + "?",
            "answers": [{"text": words[0], "answer_start": 0}],
        }
        for number, words in enumerate(passages)
    ]


def learn_tokenizer(texts: Iterable[str], size: int, special_tokens: Sequence[str]) -> Tokenizer:
    """Byte-level BPE, in place of the models' own tokenizers, so that the benchmarks need no download."""
    tokenizer = byte_tokenizer([])
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(special_tokens),
        initial_alphabet=sorted(tokenizer.get_vocab()),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
