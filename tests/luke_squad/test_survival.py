import pytest

from tests.survival import Survival


class TestSurvival(Survival):
    @pytest.fixture
    def recipe(self, luke):
        return luke

    @pytest.fixture
    def noisy_job(self, job):
        return [*job, "--dropout", 0.2]

    @pytest.fixture
    def exact_job(self, job, voyages):
        return [*job, "--global-batch-size", 8, "--eval-data-path", voyages, "--eval-batch-size", 2]
