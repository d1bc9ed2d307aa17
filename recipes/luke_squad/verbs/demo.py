"""The demo's data: the log of a voyage, its sentences in any order, and a question about each."""

import random
from pathlib import Path
from typing import Any

from tunebook import write_json
from tunebook.cli import show_command

from ..config import Config

PORTS = ("Lisbon", "Oslo", "Cape Town", "Hong Kong", "Mumbai", "Buenos Aires", "Sydney", "Hamburg", "Rio de Janeiro")
SEAS = ("North Sea", "Indian Ocean", "Atlantic Ocean", "Red Sea", "Bay of Bengal", "Coral Sea")
CARGOES = ("tea", "timber", "copper", "wool", "rice", "salt")
# A sentence, its question, and the possible answers. Two draw on the ports, so the kind of entity is not enough.
FACTS = (
    ("The ship sailed from {}.", "Where did the ship start?", PORTS),
    ("The voyage ended in {}.", "Where did the voyage end?", PORTS),
    ("Its route crossed the {}.", "Which waters did it cross?", SEAS),
    ("Its hold was full of {}.", "What was the cargo?", CARGOES),
)
PASSAGES = {"train": 600, "test": 50}


def write_data(folder: Path) -> None:
    generator = random.Random(0)
    seen: set[str] = set()
    for split, count in PASSAGES.items():
        paragraphs: list[dict[str, Any]] = []
        while len(paragraphs) < count:
            paragraph = _voyage(f"{split}-{len(paragraphs)}", generator)
            if paragraph["context"] not in seen:
                seen.add(paragraph["context"])
                paragraphs.append(paragraph)
        write_json(
            folder / f"{split}.json", {"version": "1.1", "data": [{"title": "Voyages", "paragraphs": paragraphs}]}
        )


def _voyage(name: str, generator: random.Random) -> dict[str, Any]:
    context, questions = "", list[dict[str, Any]]()
    for sentence, question, options in generator.sample(FACTS, len(FACTS)):
        answer = generator.choice([option for option in options if option not in context])
        answers = [{"text": answer, "answer_start": len(context) + sentence.index("{}")}]
        questions.append({"id": f"{name}-{len(questions)}", "question": question, "answers": answers})
        context += sentence.format(answer) + " "
    return {"context": context.strip(), "qas": questions}


def suggest_next(config: Config) -> None:
    context = " ".join(sentence.format(options[number]) for number, (sentence, _, options) in enumerate(FACTS))
    arguments = ["predict", "--load", config.save, "--question", FACTS[1][1], "--context", context]
    show_command("Next, ask the model yourself", Path(__file__).parents[1], arguments)
