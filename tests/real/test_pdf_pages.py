"""The untuned granite-docling on real PDFs, against plain transformers."""

import pypdfium2

from tests.any_vlm import families
from tests.any_vlm.test_published import GRANITE
from tests.helpers import Recipe, read_lines

MOST_TOKENS = 1024


def test_predict_writes_what_transformers_does(real_data, tmp_path):
    """A second try is tunebook's own, so there is none."""
    pdfs = real_data / "ocr/pdf_pages/pdfs"
    flags = ["--no-retry-loops", "--max-new-tokens", MOST_TOKENS]
    Recipe("any_vlm").may_cut_off("predict", "--load", GRANITE, "--images", pdfs, *flags, "--save", tmp_path)
    (model, processor), rows = families.load(GRANITE), read_lines(tmp_path / "predictions.jsonl")
    messages = [{"role": "user", "content": "<image>Convert this page to docling."}, {}]
    different = []
    for row in rows:
        pypdfium2.PdfDocument(row["file"])[0].render(scale=2).to_pil().save(tmp_path / "page.png")
        asked = {"messages": messages, "images": ["page.png"]}
        if families.answer(model, processor, asked, tmp_path, max_new_tokens=MOST_TOKENS) != row["prediction"]:
            different.append(row["file"])
    assert len(rows) == len([*tmp_path.rglob("*.md")]) == 11 and not different
