"""Images with fields, and a schema under which even an untrained model soon ends."""

import json

from tests.helpers import noise, write_lines

SCHEMA = {
    "type": "object",
    "properties": {"shop": {"enum": ["=Tea", "007"]}, "paid": {"type": "boolean"}},
    "required": ["shop", "paid"],
    "additionalProperties": False,
}


def write_receipts(folder):
    """Six rows for training, four for evaluation, and a pool with five new images and three that are not."""
    rows = [
        {"image": noise(folder / f"{n}.png", 64, 64, n).name, "text": {"paid": n < 8, "shop": ["=Tea", "007"][n % 2]}}
        for n in range(10)
    ]
    write_lines(folder / "train.jsonl", rows[:6])
    write_lines(folder / "test.jsonl", rows[6:])
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    for name, seed in {**{f"new-{n}": 20 + n for n in range(5)}, "trained": 0, "held-out": 6, "twice": 20}.items():
        noise(folder / f"pool/{name}.png", 64, 64, seed)
    return ["--data-path", folder / "train.jsonl", "--eval-data-path", folder / "test.jsonl"]
