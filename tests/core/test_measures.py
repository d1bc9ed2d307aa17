"""Scores from their samples, and how often their intervals hold the truth."""

import numpy as np
import pytest
from scipy.stats import binomtest, sem
from sklearn.metrics import f1_score

from tunebook.evaluation.confidence import acceptances, most_within
from tunebook.evaluation.intervals import difference_interval, score_interval
from tunebook.evaluation.measures import Measure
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


def error_rate_difference(random, documents, factor, shape=2.0, same_documents_are_bad=True):
    rates, lengths, groups = lines_of_documents(random, documents, shape)
    others = rates if same_documents_are_bad else lines_of_documents(random, documents, shape)[0]
    a, b = (Measure(100 * random.poisson(own * lengths), lengths) for own in (rates, factor * others))
    return difference_interval(a, b, groups), 5 * (factor - 1)


def looping_pages(random, pages, *shares):
    """A CER of 2%, and on average 100% more on the pages that loop. A measure for each share of such pages."""
    lengths, rates = random.integers(500, 3000, pages), random.gamma(2, 0.01, pages)
    loops = ((random.random(pages) < share) * random.gamma(4, 0.25, pages) for share in shares)
    return [Measure(100 * random.poisson((rates + own) * lengths), lengths, lower_is_better=True) for own in loops]


def looping(random, pages, share):
    return score_interval(*looping_pages(random, pages, share), apart(pages)), 2 + 100 * share


def looping_difference(random, pages, share, other_share):
    measures = looping_pages(random, pages, share, other_share)
    return difference_interval(*measures, apart(pages)), 100 * (other_share - share)


def wrong_lines_difference(random, documents, same_documents_are_bad):
    """5% of the lines are wrong, mostly in a few documents, and then half as many."""
    rates, others = random.beta(0.2, 3.8, (2, documents)).repeat(20, axis=1)
    shares = rates, (rates if same_documents_are_bad else others) / 2
    a, b = (Measure(100 * (random.random(len(own)) >= own)) for own in shares)
    return difference_interval(a, b, np.repeat(apart(documents), 20)), 2.5


def rare_gain(random, samples):
    draws = random.random(samples)
    return difference_interval(Measure(100 * (draws < 0.8)), Measure(100 * (draws < 0.82)), apart(samples)), 2


def accuracy_difference(random, samples):
    """The second is right on 4% where the first is wrong, and the reverse on 2%."""
    draws = random.random(samples)
    a, b = Measure(100 * (draws < 0.8)), Measure(100 * ((draws > 0.02) & (draws < 0.84)))
    return difference_interval(a, b, apart(samples)), 2


def simulated(trials, simulate, *arguments, **options):
    """The coverage in percent, and the median width."""
    random = np.random.default_rng(1)
    outcomes = [simulate(random, *arguments, **options) for _ in range(trials)]
    covered = [low <= truth <= high for (low, high), truth in outcomes]
    return 100 * np.mean(covered), np.median([high - low for (low, high), _ in outcomes])


def test_lines_must_be_drawn_by_document():
    assert 89 <= simulated(150, error_rate, 15)[0] <= 99
    assert simulated(20, error_rate, 15, grouped=False)[0] < 80
    assert 89 <= simulated(100, accuracy_difference, 200)[0] <= 99


def test_a_few_bad_documents_widen_the_interval():
    assert simulated(200, error_rate, 30, 0.1)[0] >= 92
    assert simulated(200, error_rate_difference, 30, 0.5, 0.1)[0] >= 92


def test_an_even_set_has_about_students_interval_however_large_it_is():
    for count in (200, 50_000):
        values = np.random.default_rng(0).normal(50, 10, count)
        low, high = score_interval(Measure(values), apart(count))
        assert low < values.mean() < high and 0.95 < (high - low) / (2 * 1.96 * sem(values)) < 1.2


def test_an_interval_holds_only_possible_scores():
    assert score_interval(Measure([100, 99, 100, 3]), apart(4))[0] == 0
    assert score_interval(Measure([0, 1, 0, 97], lower_is_better=True), apart(4))[1] == 100
    assert score_interval(Measure([0, 1, 0, 970], lower_is_better=True), apart(4))[1] > 100


@pytest.mark.scale
@pytest.mark.parametrize(
    ("least", "widest", "simulate", "arguments"),
    [
        (93, 12, accuracy, (0.8, 200)),
        (93, 11, accuracy, (0.98, 50)),
        (93, 2.6, error_rate, (50,)),
        (93, 7, error_rate, (10,)),
        (93, 14, error_rate, (30, 0.2)),
        (93, 25, error_rate, (30, 0.1)),
        (93, 16, error_rate, (100, 0.05)),
        (92, 75, looping, (30, 0.1)),  # One such set in 24 holds no loop at all.
        (90, 25, looping, (100, 0.03)),  # and one in 21 of these
        (93, 8, accuracy_difference, (200,)),
        (93, 12, wrong_lines_difference, (30, True)),
        (93, 15, wrong_lines_difference, (30, False)),
        (93, 19, rare_gain, (50,)),
        (93, 0.9, error_rate_difference, (50, 0.8)),
        (93, 2.3, error_rate_difference, (10, 1.0)),
        (93, 8, error_rate_difference, (30, 0.5, 0.2)),
        (93, 15, error_rate_difference, (30, 0.5, 0.2, False)),
        (93, 35, looping_difference, (50, 0.1, 0.05)),
        (93, 80, looping_difference, (30, 0.1, 0)),
    ],
)
def test_coverage(least, widest, simulate, arguments):
    covered, width = simulated(1000, simulate, *arguments)
    print(simulate.__name__, arguments, f"{covered:.1f}%, {width:.2f} wide")
    assert covered >= least and width <= widest


def test_the_share_that_needs_no_review():
    measure = Measure([100, 100, 0, 100, 100, 0])
    choices = acceptances([0.99, 0.9, 0.9, 0.8, 0.7, 0.1], measure)
    assert [round(most_within(choices, rate).share) for rate in (0, 19, 20, 50)] == [17, 17, 83, 100]
    assert most_within(choices, 20).confidence == 0.7
    assert most_within(acceptances([0.9, 0.1], Measure([0, 100])), 10) is None


@pytest.mark.parametrize("values", [[0, 0], [3, 3], [1e-5, 7e-4], [97.5, 98.1], [-2, 5], [0.3]])
def test_a_charts_points_lie_where_its_axis_says(values):
    chart = line_chart("", [*enumerate(values, start=1)])
    (bottom, low), (top, high) = chart.y_ticks[0], chart.y_ticks[-1]
    assert (bottom, top) == (HEIGHT, 0) and 2 <= len(chart.y_ticks) <= 7
    read = [float(high) - y / HEIGHT * (float(high) - float(low)) for _, y in chart.dots]
    assert read == pytest.approx(values, abs=1e-3 * (float(high) - float(low)))
