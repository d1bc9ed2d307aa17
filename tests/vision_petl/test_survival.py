import pytest

from tests.survival import Survival


class TestSurvival(Survival):
    @pytest.fixture
    def recipe(self, petl):
        return petl

    @pytest.fixture
    def noisy_job(self, bases, photos):
        flags = ["--global-batch-size", 4, "--method", "utuning", "--no-eval-each-epoch"]
        return ["--load", bases / "vit", "--data-path", photos, *flags]

    @pytest.fixture
    def exact_job(self, job):
        return [*job, "--method", "lora"]
