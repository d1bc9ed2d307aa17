import pytest

from tests.helpers import Recipe, write_six_rows

OWN_FLAGS = {
    "glm4v_moe": ["--max-new-tokens", 3],
    "deepseek_ocr2": ["--max-new-tokens", 3, "--lora-rank", 2],
    "luke_squad": [],
    "vision_petl": ["--method", "lora", "--no-eval-each-epoch"],
}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return write_six_rows(tmp_path / "data")


class Job:
    """Six steps of one row each, in the file's order."""

    def __init__(self, name, data):
        self.recipe, self.data = Recipe(name), data[name]
        self.flags = ["--load", "tiny", "--data-path", self.data, "--train-iters", 6, "--global-batch-size", 1]
        self.flags += ["--lr", 1e-3, "--no-shuffle", "--no-eval-first", *OWN_FLAGS[name]]
        self.scored = ["--eval-data-path", self.data]

    def __call__(self, save, *flags, status=0):
        return self.recipe(self.flags, *flags, "--save", save, status=status)

    def on_two_ranks(self, save, *flags):
        flat = [part for item in flags for part in (item if isinstance(item, list) else [item])]
        return [*self.flags, "--global-batch-size", 2, *flat, "--save", save]


@pytest.fixture
def jobs(data):
    return lambda name: Job(name, data)


@pytest.fixture
def petl(jobs):
    return jobs("vision_petl")


@pytest.fixture
def glm(jobs):
    return jobs("glm4v_moe")


@pytest.fixture
def store(monkeypatch, tmp_path):
    from tests.store import serving_s3

    with serving_s3(monkeypatch, tmp_path) as store:
        store.url = f"s3://{store.bucket}/out"
        yield store
