"""Scores from their samples, and how often their intervals hold the truth."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import f1_score

from tunebook.evaluation.confidence import acceptances, doubtful_places, most_within
from tunebook.evaluation.measures import Measure, difference_interval, score_interval
from tunebook.evaluation.pages.chart import HEIGHT, line_chart


def apart(count):
    return [*map(str, range(count))]


def test_a_resample_scores_as_the_repeated_samples_do():
    random = np.random.default_rng(0)
    values, weights, classes = random.random(9), random.integers(1, 5, 9), np.array([*"abcabcabc"])
    for _ in range(20):
        drawn = random.integers(9, size=random.integers(3, 9))
        counts = np.bincount(drawn, minlength=9)[None]
        assert Measure(values, weights).resampled(counts) == pytest.approx(values[drawn].sum() / weights[drawn].sum())
        assert Measure(values, median=True).resampled(counts) == pytest.approx(np.median(values[drawn]))
        means = [values[drawn][classes[drawn] == name].mean() for name in set(classes[drawn])]
        assert Measure(values, classes=classes).resampled(counts) == pytest.approx(np.mean(means))


def test_a_resample_has_the_macro_f1_of_scikit_learn():
    random = np.random.default_rng(0)
    true, said = random.choice([*"abc"], 12), random.choice([*"abcd"], 12)
    measure = Measure((200 * (true == said)).tolist(), classes=true.tolist(), predicted=said.tolist())
    for drawn in random.integers(12, size=(20, 6)):
        expected = 100 * f1_score(true[drawn], said[drawn], labels=np.unique(true[drawn]), average="macro")
        assert measure.resampled(np.bincount(drawn, minlength=12)[None]) == pytest.approx(expected)
        assert measure.at(drawn).score() == pytest.approx(expected)


def test_a_perfect_score_is_not_certain_and_one_group_has_no_interval():
    expected = binomtest(50, 50).proportion_ci(method="wilson")
    assert score_interval(Measure([100] * 50), apart(50)) == pytest.approx((100 * expected.low, 100))
    assert score_interval(Measure([100, 0, 0]), ["a"] * 3) is None


def accuracy(random, share, samples):
    return score_interval(Measure(100 * (random.random(samples) < share)), apart(samples)), 100 * share


def lines_of_documents(random, documents, shape=2.0):
    """Each document has an error rate of its own, with a mean of 5%, and 20 lines."""
    rates, lengths = random.gamma(shape, 0.05 / shape, documents).repeat(20), random.integers(10, 60, 20 * documents)
    return rates, lengths, np.repeat(apart(documents), 20)


def error_rate(random, documents, shape=2.0, *, grouped=True):
    rates, lengths, groups = lines_of_documents(random, documents, shape)
    measure = Measure(100 * random.poisson(rates * lengths), lengths, lower_is_better=True)
    return score_interval(measure, groups if grouped else apart(len(groups))), 5


def error_rate_difference(random, documents, factor):
    rates, lengths, groups = lines_of_documents(random, documents)
    a, b = (Measure(100 * random.poisson(own * rates * lengths), lengths) for own in (1, factor))
    return difference_interval(a, b, groups), 5 * (factor - 1)


def accuracy_difference(random, samples):
    """The second is right on 4% where the first is wrong, and the reverse on 2%."""
    draws = random.random(samples)
    a, b = Measure(100 * (draws < 0.8)), Measure(100 * ((draws > 0.02) & (draws < 0.84)))
    return difference_interval(a, b, apart(samples)), 2


def coverage(trials, simulate, *arguments, **options):
    random = np.random.default_rng(1)
    outcomes = (simulate(random, *arguments, **options) for _ in range(trials))
    return 100 * np.mean([low <= truth <= high for (low, high), truth in outcomes])


def test_lines_must_be_drawn_by_document():
    assert 89 <= coverage(150, error_rate, 15) <= 99
    assert coverage(40, error_rate, 15, grouped=False) < 70
    assert 89 <= coverage(150, accuracy_difference, 200) <= 99


@pytest.mark.scale
@pytest.mark.parametrize(
    ("least", "simulate", "arguments"),
    [
        (93, accuracy, (0.8, 200)),
        (93, accuracy, (0.98, 50)),
        (93, error_rate, (50,)),
        (90, error_rate, (10,)),
        (80, error_rate, (30, 0.2)),
        (93, accuracy_difference, (200,)),
        (93, error_rate_difference, (50, 0.8)),
        (93, error_rate_difference, (10, 1.0)),
    ],
)
def test_coverage(least, simulate, arguments):
    print(simulate.__name__, arguments, found := coverage(1000, simulate, *arguments))
    assert least <= found <= (100 if arguments == (0.98, 50) else 98)  # Wilson's bound makes that one wide.


def test_the_share_that_needs_no_review():
    measure = Measure([100, 100, 0, 100, 100, 0])
    choices = acceptances([0.99, 0.9, 0.9, 0.8, 0.7, 0.1], measure)
    assert [round(most_within(choices, rate).share) for rate in (0, 19, 20, 50)] == [17, 17, 83, 100]
    assert most_within(choices, 20).confidence == 0.7
    assert most_within(acceptances([0.9, 0.1], Measure([0, 100])), 10) is None
    assert doubtful_places([9, 0, 1, None, 0, 2], measure) == [5, 2]


@pytest.mark.parametrize("values", [[0, 0], [3, 3], [1e-5, 7e-4], [97.5, 98.1], [-2, 5], [0.3]])
def test_a_charts_points_lie_where_its_axis_says(values):
    chart = line_chart("", [*enumerate(values, start=1)])
    (bottom, low), (top, high) = chart.y_ticks[0], chart.y_ticks[-1]
    assert (bottom, top) == (HEIGHT, 0) and 2 <= len(chart.y_ticks) <= 7
    read = [float(high) - y / HEIGHT * (float(high) - float(low)) for _, y in chart.dots]
    assert read == pytest.approx(values, abs=1e-3 * (float(high) - float(low)))
