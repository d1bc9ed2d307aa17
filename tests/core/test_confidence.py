"""Which labels are called wrong, and what an acceptance threshold is said to give."""

import numpy as np
import pytest

from tunebook.evaluation.confidence import doubtful_places, held_out_acceptances
from tunebook.evaluation.measures import Measure


def named(*kinds):
    """Each kind is (how many, their CER, the confidence, the doubt), and may have a label that they share."""
    rows = [own for count, *own in kinds for _ in range(count)]
    predictions = [
        {"confidence": confidence, "label_doubt": doubt, "reference": label or place}
        for place, (_, confidence, doubt, *label) in enumerate(rows)
    ]
    return doubtful_places(predictions, Measure([50 * row[0] for row in rows], [50] * len(rows), lower_is_better=True))


RIGHT = (40, 0, 0.99, 0)


def test_a_good_model_names_the_labels_that_it_is_sure_of():
    sure = [(1, 100, 0.95, 4), (1, 2, 0.99, 9)]
    unsure = [(1, 100, 0.6, 9), (1, 100, 0.95, 0.5), (1, 100, 0.95, None)]
    assert named(*sure, *unsure, RIGHT) == [1, 0]


@pytest.mark.parametrize(
    "kinds",
    [
        [(20, 100, 0.99, 30)],
        [(20, 100, 0.05, 30), RIGHT],
        [(20, 100, 0.99, 30), RIGHT],
        [(1, 100, 0.99, 30), (3, 0, 0.99, 0)],
        [(19, 100, 0.99, 30), (1, 5000, 0.99, 30)],
        [(2, 60, 0.99, 30), (18, 20, 0.99, 30)],
        [(6, 100, 0.99, 30, "a class that it never learned"), RIGHT],
    ],
    ids=["always wrong", "unsure", "often wrong", "too few to tell", "loops", "a poor reader", "one class"],
)
def test_a_bad_model_names_no_label(kinds):
    assert named(*kinds) == []


def test_a_page_with_another_pages_text_is_named_though_no_page_is_read_perfectly():
    assert named((1, 80, 0.98, 900), (30, 2, 0.98, 20)) == [0]


def test_an_acceptance_threshold_gives_on_new_samples_what_the_report_says():
    """A confidence of c is right with the probability c, so the error rate from a threshold t on is (1 - t) / 2."""
    random, said, true = np.random.default_rng(0), [], []
    for _ in range(100):
        confidences = random.uniform(0.5, 1, 100)
        measure = Measure((100 * (random.random(100) < confidences)).tolist())
        if found := held_out_acceptances(confidences.tolist(), measure, [*map(str, range(100))], [2])[2]:
            said.append(found.error_rate)
            true.append(50 * (1 - found.confidence))
    assert np.mean(true) > 5 and np.mean(said) == pytest.approx(np.mean(true), abs=2)


def test_a_document_is_never_on_both_sides_of_a_threshold():
    measure, confidences = Measure([100, 100, 0, 0]), [0.8, 0.9, 0.85, 0.7]
    found = held_out_acceptances(confidences, measure, [*"aabb"], [0])[0]
    assert (found.confidence, found.share, found.error_rate) == (0.8, 50, 100)
    assert held_out_acceptances(confidences, measure, [*"aaaa"], [0]) == {}
