import pytest

from tests.safety.conftest import OWN_FLAGS


@pytest.mark.parametrize("name", OWN_FLAGS)
def test_what_would_break_the_export_shows_before_the_first_step(jobs, name, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left")

    # Where each recipe's export writes one of its side files.
    places = {
        "glm4v_moe": "tunebook.recipes.glm4v_moe.export.copy_model_files",
        "luke_squad": "tunebook.recipes.luke_squad.model.tokenizing.write_json",
    }
    monkeypatch.setattr(places.get(name, "tunebook.weights.export.write_json"), refuse)
    printed = jobs(name)(tmp_path / "run", status=1)
    assert "the export would fail after training: No space left" in printed
    assert "step 1/" not in printed and not (tmp_path / "run/metrics.jsonl").exists()
