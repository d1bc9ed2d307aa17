"""Scoring, `diff` and the report take seconds and little memory, or refuse, whatever they are given."""

import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tunebook import BadRow
from tunebook.documents import Normalisation, compare_page, loop_ends
from tunebook.documents.scores.pages import require_scorable_page
from tunebook.documents.scores.tables import MOST_ELEMENTS, teds
from tunebook.evaluation.boxes import MOST_BOXES, mean_iou, require_scorable_boxes
from tunebook.evaluation.diff import diff
from tunebook.evaluation.edits import LONGEST_PREDICTION, LONGEST_REFERENCE, edit_share
from tunebook.evaluation.examples import Example
from tunebook.evaluation.measures import Measure
from tunebook.evaluation.pages.render import render
from tunebook.evaluation.result import Evaluation
from tunebook.evaluation.subjects import Subject

ROOT = Path(__file__).parents[2]
MEMORY, SECONDS = 2**30, 20  # of address space, and of CPU time
PLAIN = Normalisation()


def text(length, seed=0, letters="abcdefgh "):
    return "".join(random.Random(seed).choices(letters, k=length))


def table(rows, columns, seed=0):
    draw = random.Random(seed)
    lines = ("".join(f"<td>{draw.randrange(10**5)}</td>" for _ in range(columns)) for _ in range(rows))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def pipes(rows, columns):
    """Short rows, which Markdown fills with empty cells."""
    return "|a" * columns + "|\n" + "|-" * columns + "|\n" + "|a\n" * rows + "\n"


def references_past_the_limits():
    for reference in (text(10**6), table(10_000, 10), table(700, 10), pipes(80, 80), pipes(250, 250) * 50):
        for refuse in (require_scorable_page, lambda own, rules: compare_page(own, own, rules)):
            with pytest.raises(BadRow, match="can be scored"):
                refuse(reference, PLAIN)
    with pytest.raises(BadRow, match="boxes"):
        require_scorable_boxes([(0, 0, 1, 1)] * (MOST_BOXES + 1))


def predictions_past_the_limits():
    reference = table(20, 5)
    for more in (text(10**6), table(10_000, 10), "\n" + pipes(250, 250) * 100, "<table><td>" + "<b></b>" * 20_000):
        scores = compare_page(reference + more, reference, PLAIN)
        assert scores["teds"] == 0 and scores["character_errors"] >= len(more.strip())
    assert edit_share(text(10**6), text(10**6, 1)) == 1
    assert compare_page('{"a": 1}' + " " * 10**6 + "#", '{"a": 1}', PLAIN)["fields"]["matched"] == 0
    assert mean_iou([(0, 0, 1, n) for n in range(10**5)], [(0, 0, 1, n) for n in range(MOST_BOXES)]) == 0


def the_longest_texts():
    scores = compare_page(text(LONGEST_PREDICTION), text(LONGEST_REFERENCE, 1), PLAIN)
    assert 100 < scores["cer"] < 200


def the_longest_loops():
    assert min(loop_ends("-" * 10**6, "-" * LONGEST_REFERENCE)) == LONGEST_REFERENCE + 1
    runs = "".join(text(2, seed) * (30 + seed % 7) + "." for seed in range(1400))
    assert not [*loop_ends(runs * 10, runs)]


def the_largest_table():
    assert 0.1 < teds(table(2 * MOST_ELEMENTS // 12, 11), table(MOST_ELEMENTS // 12, 11, 1)) < 0.5


def the_most_tables():
    said, wanted = ("".join(table(1, 1, seed + count) for seed in range(count)) for count in (4500, 2400))
    assert 0.2 < teds(said, wanted) < 0.6


def tables_that_are_each_slow_to_compare():
    said, wanted = ("".join(table(35, 10, seed + start) for seed in range(15)) for start in (0, 100))
    assert 0.1 < teds(said, wanted) < 0.5


def the_longest_cells():
    said, wanted = (f"<table><tr><td>{text(length, length)}</td></tr></table>" for length in (199_000, 99_000))
    assert 0.5 <= teds(said, wanted) < 0.8


def markup_that_never_closes():
    for unit in ("<!--", "<a ", "*a _", "<?", "<![CDATA[", "&#", "<table ", "```", "|", "\\"):
        assert compare_page("|a|\n|-|\n|" + unit * (190_000 // len(unit)), table(2, 2), PLAIN)["teds"] < 50


def fields_under_a_long_key():
    said = '{"' + "k" * 90_000 + '": {' + ",".join(f'"{n}":1' for n in range(11_000)) + "}}"
    assert compare_page(said, '{"a": 1}', PLAIN)["fields"]["predicted"] == 11_000


def the_most_boxes():
    boxes = [(0, 0, 10, n + 1) for n in range(2 * MOST_BOXES)]
    assert mean_iou(boxes, boxes[:MOST_BOXES]) == 0.5


def a_page_of_long_samples():
    marked = [("a" * 10**6, ""), ("the answer", "right"), *[("b", ""), ("c", "wrong")] * 10**5]
    sample = Example("", {"plain": text(10**6), "marked": marked})
    page = render("samples.jinja", step=0, worst=[sample], doubtful=[], acceptance=None, by_field={}, confusion=None)
    assert len(page) < 500_000 and "the answer" in page and "992,000 characters are not shown" in page


def a_diff_of_many_equal_samples():
    count, folders = 100_000, [Path("a"), Path("b")]
    subjects = [Subject("one key", str(n)) for n in range(count)]
    for right, folder in enumerate(folders, start=5):
        values, classes = [100 * (n % 10 < right) for n in range(count)], [str(n % 999) for n in range(count)]
        measures = {"top1": Measure(values), "by_class": Measure(values, classes=classes)}
        rows = [{"id": n, "prediction": "a", "reference": "b"} for n in range(count)]
        folder.mkdir()
        Evaluation({"top1": 10 * right}, rows, measures=measures, subjects=subjects).write(folder)
    diff(folders, Path("diff"))
    assert '"b_is": "better"' in Path("diff/diff.json").read_text()


QUICK = [references_past_the_limits, predictions_past_the_limits, fields_under_a_long_key, a_page_of_long_samples]
SLOW = [
    the_longest_texts, the_longest_loops, the_largest_table, the_most_tables, tables_that_are_each_slow_to_compare,
    the_longest_cells, markup_that_never_closes, the_most_boxes, a_diff_of_many_equal_samples,
]  # fmt: skip


@pytest.mark.parametrize(
    "cases",
    [pytest.param(QUICK, id="past"), *(pytest.param([c], id=c.__name__, marks=pytest.mark.scale) for c in SLOW)],
)
def test_under_a_cap_on_memory_and_time(cases, tmp_path):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.core.test_score_limits", *(case.__name__ for case in cases)]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


if __name__ == "__main__":
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS,) * 2)
    for name in sys.argv[1:]:
        start = time.process_time()
        globals()[name]()
        print(f"{name}: {time.process_time() - start:.1f} s")
