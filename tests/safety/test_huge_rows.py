"""A huge text is refused at once, by a process that may take 3 GiB."""

import contextlib
import resource

import pytest

from tests.helpers import Recipe, noise, write_lines

ROWS = {
    "glm4v_moe": lambda text: {"query": "Q", "response": text},
    "deepseek_ocr2": lambda text: {"image": "a.png", "text": text},
}


@contextlib.contextmanager
def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    yield


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize(("flag", "size"), [("--data-path", 10**7), ("--eval-data-path", 10**6)])
def test_it_is_a_bad_row(name, flag, size, tmp_path):
    noise(tmp_path / "a.png", 30, 30)
    short, huge = (write_lines(tmp_path / f"{n}.jsonl", [ROWS[name]("ab c " * (n // 5))]) for n in (5, size))
    flags = ["--load", "tiny", "--data-path", short, flag, huge, "--save", tmp_path / "run"]
    assert f"{huge}, line 1: its text has" in Recipe(name).on_ranks(1, flags, around=capped, status=2)
