import pytest

from tests.any_vlm.families import write_family
from tests.helpers import Recipe, noise, write_lines


@pytest.fixture(scope="session")
def vlm():
    return Recipe("any_vlm")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return write_family("idefics3", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Images of several shapes, so with several numbers of tiles; two in one row; text alone; and two answers."""
    folder, rows = tmp_path_factory.mktemp("chats"), []
    for number, sizes in enumerate([[(90, 90)], [], [(120, 40), (60, 70)], [(40, 130)]]):
        images = [noise(folder / f"{number}-{n}.png", *size, number + n).name for n, size in enumerate(sizes)]
        turns = ["<image>" * len(images) + f"Row {number}?", "word " * number + "end"]
        turns += ["More?", "Nothing."] * (number == 3)
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
        rows.append({"messages": messages, "images": images})
    return write_lines(folder / "chats.jsonl", rows)


@pytest.fixture(scope="session")
def job(chats):
    return [
        *("--data-path", chats, "--train-iters", 2, "--global-batch-size", 4, "--lr", 1e-3, "--no-shuffle"),
        *("--max-new-tokens", 6, "--no-eval-first", "--no-retry-loops"),
    ]
