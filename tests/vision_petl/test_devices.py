import pytest

from tests.devices import assert_accelerator_follows_cpu, assert_nothing_is_read_back


@pytest.mark.parametrize(
    "flags",
    [
        ["--micro-batch-size", 2, "--method", "lora+utuning+side"],
        ["--micro-batch-size", 2, "--method", "linear", "--no-augment"],
    ],
)
def test_the_accumulation_never_waits_for_the_device(petl, job, tmp_path, flags):
    assert_nothing_is_read_back(petl, [*job, *flags], tmp_path)


def test_an_accelerator_follows_the_cpu(petl, job, photos, accelerator, tmp_path):
    assert_accelerator_follows_cpu(petl, [*job, "--eval-data-path", photos], accelerator, tmp_path)
