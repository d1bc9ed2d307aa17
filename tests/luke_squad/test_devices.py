import pytest

from tests.devices import assert_accelerator_follows_cpu, assert_nothing_is_read_back


@pytest.mark.parametrize("flags", [[], ["--no-entities"]])
def test_the_accumulation_never_waits_for_the_device(luke, job, tmp_path, flags):
    assert_nothing_is_read_back(luke, [*job, *flags], tmp_path)


def test_an_accelerator_follows_the_cpu(luke, job, voyages, accelerator, tmp_path):
    assert_accelerator_follows_cpu(luke, [*job, "--eval-data-path", voyages], accelerator, tmp_path)
