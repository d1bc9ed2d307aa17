import pytest

from tests.helpers import Recipe
from tunebook.recipes.luke_squad.model.tiny import write_tiny
from tunebook.recipes.luke_squad.verbs import demo


@pytest.fixture(scope="session")
def luke():
    return Recipe("luke_squad")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_tiny(folder)
    return folder


@pytest.fixture(scope="session")
def voyages(tmp_path_factory):
    """Twelve questions."""
    folder = tmp_path_factory.mktemp("voyages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "PASSAGES", {"train": 3})
        demo.write_data(folder)
    return folder / "train.json"


@pytest.fixture(scope="session")
def job(base, voyages):
    """Twelve samples in tens leave a step in which one rank of two has empty micro-batches."""
    return [
        "--load",
        base,
        "--data-path",
        voyages,
        "--train-iters",
        4,
        "--global-batch-size",
        10,
        "--lr",
        1e-3,
        "--dropout",
        0,
    ]


@pytest.fixture(scope="session")
def roberta_tokenizer():
    from huggingface_hub import snapshot_download

    return snapshot_download("FacebookAI/roberta-base", allow_patterns=["*.json", "*.txt"])
