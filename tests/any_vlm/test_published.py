"""Short cases on real weights. `tests/real` has the long ones."""

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.any_vlm import families
from tests.helpers import read_lines, steps, write_lines

GRANITE, SMOLVLM = "ibm-granite/granite-docling-258M", "HuggingFaceTB/SmolVLM-256M-Instruct"
ANSWERS = {
    GRANITE: families.Family(None, "<|end_of_text|>"),
    SMOLVLM: families.Family(None, "<end_of_utterance>", before_answer=" "),
}


@pytest.mark.parametrize("name", [GRANITE, pytest.param(SMOLVLM, marks=pytest.mark.scale)])
def test_a_real_model_reads_a_line_and_has_the_stock_loss(vlm, tmp_path, name):
    image = Image.new("RGB", (1200, 280), "white")
    ImageDraw.Draw(image).text((60, 110), "Invoice 4711 is paid", fill="black", font=ImageFont.load_default(48))
    image.save(tmp_path / "a.png")
    question = "<image>" + ("Convert this page to docling." if name == GRANITE else "What is written here?")
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "Invoice 4711 is paid"}]
    data = write_lines(tmp_path / "a.jsonl", [row := {"messages": messages, "images": ["a.png"]}])
    flags = ["--config", "lora", "--load", name, "--data-path", data, "--eval-data-path", data, "--max-new-tokens", 40]
    model, processor = families.load(name)
    processor.image_processor.size["longest_edge"] = 1024  # three tiles, for speed
    processor.save_pretrained(tmp_path / "small")
    vlm(flags, "--processor-path", tmp_path / "small", "--cache-vision", "--epochs", 1, "--save", tmp_path / "run")

    loss, count = families.summed_loss(ANSWERS[name], model.requires_grad_(False), processor, row, tmp_path)
    assert steps(tmp_path / "run") == pytest.approx([loss.item() / count], rel=1e-4)
    [before] = read_lines(tmp_path / "run/before-training/predictions.jsonl")
    assert "Invoice 4711 is paid" in before["prediction"] and (name == SMOLVLM or before["cer"] < 20)
