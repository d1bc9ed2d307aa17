import json
import shutil

import pytest

from tests.survival import Survival


class TestSurvival(Survival):
    @pytest.fixture
    def recipe(self, glm):
        return glm

    @pytest.fixture
    def noisy_job(self, job, base, tmp_path):
        folder = shutil.copytree(base, tmp_path / "base")
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["attention_dropout"] = 0.2
        (folder / "config.json").write_text(json.dumps(config))
        return [*job, "--load", folder, "--shuffle"]

    @pytest.fixture
    def exact_job(self, job, chats):
        return [*job, "--shuffle", "--eval-data-path", chats, "--no-eval-first", "--eval-batch-size", 2]
