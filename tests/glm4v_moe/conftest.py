import pytest

from tests.helpers import Recipe, noise, write_lines
from tunebook.recipes.glm4v_moe.model.tiny import write_tiny


@pytest.fixture(scope="session")
def glm():
    return Recipe("glm4v_moe")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_tiny(folder)
    return folder


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Eleven rows. In order and one at a time, rank 1 of two gets only text; step 2 of four rows has no image."""
    folder = tmp_path_factory.mktemp("chats")
    rows = []
    for number, image_count in enumerate([1, 0, 2, 0, 0, 0, 0, 0, 1, 0, 1]):
        images = [
            noise(folder / f"{number}-{n}.png", 40 + 30 * n, 60 + 7 * number, number + n).name
            for n in range(image_count)
        ]
        messages = [
            {"role": "user", "content": "Look: " + "<image> and " * image_count + f"row {number}?"},
            {"role": "assistant", "content": "word " * number + "end"},
        ]
        if number % 3 == 0:
            messages += [{"role": "user", "content": "More?"}, {"role": "assistant", "content": "<think>hm</think>No."}]
        rows.append({"messages": messages, "images": images})
    return write_lines(folder / "chats.jsonl", rows)


@pytest.fixture(scope="session")
def job(base, chats):
    """A short run with an epoch boundary and a short step in it. All rows are in one mode, as the stock model's are."""
    return [
        *("--load", base, "--data-path", chats, "--train-iters", 5, "--global-batch-size", 4),
        *("--lr", 1e-3, "--weight-decay", 0.1, "--no-shuffle", "--max-new-tokens", 6, "--thinking"),
    ]
