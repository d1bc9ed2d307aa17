"""The model card's lines for loading an export."""

from pathlib import Path

from tunebook import read_json
from tunebook.sources import Source
from tunebook.weights import Card, save_card

from ..config import Config

WITH_TUNEBOOK = """
import tunebook

model = tunebook.load(".")
print(model.predict("Who sailed to Oslo?", "Ada Lovelace sailed to Oslo in 1840.")["prediction"])
"""
WITH_TRANSFORMERS = """
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForQuestionAnswering.from_pretrained(".")
"""


def write_card(folder: Path, source: Source, config: Config) -> None:
    save_card(folder, source, config, task="question-answering", usage=usage)


def usage(card: Card) -> list[str]:
    if read_json(card.folder / "config.json")["model_type"] != "luke":
        windows = "tunebook cuts a long passage into windows, with the run's limits:"
        return [windows, card.python(WITH_TUNEBOOK), "transformers loads it too:", card.python(WITH_TRANSFORMERS)]
    mentions = "The run linked entities with a `--mention-candidates` file, which is not in this folder."
    return [
        "tunebook cuts a long passage into windows and finds its entities, with the run's limits:",
        card.python(WITH_TUNEBOOK),
        *([mentions] if card.setting("mention_candidates") else []),
        "transformers loads the model too, but leaves the windows and the entities to you:",
        card.python(WITH_TRANSFORMERS),
    ]
