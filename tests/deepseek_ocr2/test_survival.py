import json
import shutil

import pytest

from tests.survival import Survival


class TestSurvival(Survival):
    @pytest.fixture
    def recipe(self, ocr):
        return ocr

    @pytest.fixture
    def noisy_job(self, job, base, tmp_path):
        folder = shutil.copytree(base, tmp_path / "base")
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"]["encoder_config"]["attention_dropout"] = 0.2
        (folder / "config.json").write_text(json.dumps(config))
        return [*job, "--load", folder, "--shuffle", "--freeze-tokenizer", "--freeze-decoder"]

    @pytest.fixture
    def exact_job(self, job, pages):
        return [*job, "--shuffle", "--global-batch-size", 4, "--eval-data-path", pages, "--eval-batch-size", 1]
