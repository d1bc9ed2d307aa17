"""The model card's lines for loading an export."""

from pathlib import Path

from tunebook import read_json
from tunebook.sources import Source
from tunebook.weights import Card, TensorFiles, save_card

from ..config import Config
from ..model.candidates import CANDIDATES_FILE

WITH_TUNEBOOK = """
import tunebook

{loading}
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
    if "qa_outputs.weight" not in TensorFiles.of_model(card.folder).tensors:
        return ["This model has no answer head. Give its folder as `--load` to train one."]
    if read_json(card.folder / "config.json")["model_type"] != "luke":
        windows = "tunebook cuts a long passage into windows, with the run's limits:"
        loading = "transformers loads it too:"
    else:
        table = f" with `{CANDIDATES_FILE}`" * (card.folder / CANDIDATES_FILE).is_file()
        windows = f"tunebook cuts a long passage into windows and finds its entities{table}, with the run's limits:"
        loading = "transformers loads the model too, but leaves the windows and the entities to you:"
    abstention = "The model always gives an answer."
    if card.setting("squad_version") == "2.0":
        abstention = (
            "The model may give no answer: the prediction is empty when the score of the first token, in every window, "
            f"beats the best span by more than {card.setting('no_answer_threshold'):g}."
        )
    return [
        windows,
        card.python(WITH_TUNEBOOK.format(loading=card.loading())),
        abstention,
        loading,
        card.python(WITH_TRANSFORMERS),
    ]
