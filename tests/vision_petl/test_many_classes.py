import tracemalloc

import numpy as np
import torch

from tests.helpers import read_json
from tunebook.recipes.vision_petl.evaluate import _rank, score
from tunebook.training import Confusion
from tunebook.training.report import _most_confused


def scored(count, samples):
    """The evaluation, and each sample's true and predicted class."""
    pairs = np.random.default_rng(0).integers(count, size=(samples, 2))
    pairs[::2, 1] = pairs[::2, 0]
    rows = [
        {"reference": f"c{a}", "prediction": f"c{b}", "reference_rank": 1 + (a != b), "loss": 0}
        for a, b in pairs.tolist()
    ]
    return score(rows, [f"c{number}" for number in range(count)]), pairs


def test_the_report_shows_the_most_confused_classes_from_either_form():
    evaluation, pairs = scored(50, 600)
    matrix = np.zeros((50, 50), dtype=int)
    np.add.at(matrix, tuple(pairs.T), 1)
    assert evaluation.files["confusion.json"]["matrix"] == matrix.tolist()

    errors = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    kept = np.sort(np.argsort(-errors, kind="stable")[:30])
    expected = Confusion([f"c{number}" for number in kept], matrix[np.ix_(kept, kept)].tolist())
    assert _most_confused(evaluation.confusion) == expected
    assert _most_confused(Confusion(evaluation.confusion.classes, matrix.tolist())) == expected


def test_a_rank_is_the_place_in_a_stable_sort():
    logits = torch.tensor([1, 3, torch.nan, 1, -torch.inf, 3, torch.nan, 0])
    assert [_rank(logits, label) for label in logits.argsort(descending=True, stable=True)] == [*range(1, 9)]


def test_memory_follows_the_samples_and_not_the_square_of_the_classes(tmp_path):
    tracemalloc.start()
    try:
        evaluation, pairs = scored(3000, 3000)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20  # One matrix would take 69 MiB.
        evaluation.write(tmp_path)
        _most_confused(evaluation.confusion)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    cells, counts = np.unique(pairs, axis=0, return_counts=True)
    assert read_json(tmp_path / "confusion.json")["cells"] == np.column_stack([cells, counts]).tolist()
