import shutil

import pytest
from transformers import DeepseekOcr2ForConditionalGeneration

from tests.helpers import noise, read_json, write_lines
from tests.planned_memory import assert_planned, measuring_steps
from tunebook.recipes.deepseek_ocr2.model.published import build_processor
from tunebook.recipes.deepseek_ocr2.model.tiny import tiny_config, tiny_processor

SETTINGS = {
    "everything": [],
    "recomputed": ["--recompute"],
    "frozen SAM": ["--freeze-tokenizer"],
    "qlora": ["--lora-rank", 8, "--quantize", "nf4"],
}


@pytest.mark.scale
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    ("size", "count", "letters"), [((900, 1350), 1, 999), ((600, 50), 5, 20)], ids=["page", "lines"]
)
def test_the_plan_is_within_a_tenth_of_a_real_step(ocr, base, tmp_path, name, size, count, letters):
    """At the real view sizes, on a page with six tiles, and on several lines."""
    sizes = tiny_config(tiny_processor())
    sizes.vision_config.sam_config.update({"image_size": 1024, "window_size": 14, "hidden_size": 64, "mlp_dim": 256})
    sizes.vision_config.sam_config.update({"num_hidden_layers": 6, "global_attn_indexes": [5]})
    folder = shutil.copytree(base, tmp_path / "base")
    DeepseekOcr2ForConditionalGeneration(sizes).save_pretrained(folder)
    build_processor(tiny_processor().tokenizer, 1024).save_pretrained(folder)
    # No image comes twice, or the measured steps would find its features in the cache.
    rows = [{"image": noise(tmp_path / f"{n}.png", *size, n).name, "text": "x" * letters} for n in range(2 * count)]
    flags = ["--load", folder, "--data-path", write_lines(tmp_path / "rows.jsonl", rows), *SETTINGS[name]]
    with measuring_steps():
        ocr(flags, "--global-batch-size", count, "--save", tmp_path / "run")
    assert_planned(ocr, [*flags, "--global-batch-size", count], tmp_path / "run", f"OCR, {name}, {count} sample(s)")


def test_qlora_fits_6_gib(ocr, real_data, tmp_path):
    real = ["--load", real_data / "model_meta/DeepSeek-OCR-2", "--world-size", 1, "--device-memory-gib", 6]
    ocr("plan", "--config", "qlora", real, "--device", "cuda", "--save", tmp_path)
    assert read_json(tmp_path / "plan.json")["fits"]
