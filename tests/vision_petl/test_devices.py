import pytest

from tests.devices import assert_accelerator_follows_cpu, assert_nothing_is_read_back
from tunebook.recipes.vision_petl.model.backbone import load_backbone


@pytest.mark.parametrize(
    "flags",
    [
        ["--micro-batch-size", 2, "--method", "lora+utuning+side"],
        ["--micro-batch-size", 2, "--method", "linear", "--no-augment"],
        ["--micro-batch-size", 2, "--method", "linear", "--no-augment", "--cache-gib", 5e-7],  # room for two
    ],
)
def test_the_accumulation_never_waits_for_the_device(petl, job, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
    assert_nothing_is_read_back(petl, [*job, *flags], tmp_path / "run")


def test_no_kernels_come_from_the_hub(job):
    assert not load_backbone(job[1], ["a", "b"], "sdpa")[0].use_kernels


def test_an_accelerator_follows_the_cpu(petl, job, photos, accelerator, tmp_path):
    assert_accelerator_follows_cpu(petl, [*job, "--eval-data-path", photos], accelerator, tmp_path)
