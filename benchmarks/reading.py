"""Times granite-docling on real receipts and PDFs, after its vision encoder, against transformers and llama.cpp."""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
import urllib3
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForImageTextToText

from material import inputs_folder, read_rows, required_data, write_rows
from tunebook import track
from tunebook.documents import loops
from tunebook.recipes.any_vlm.config import Config
from tunebook.recipes.any_vlm.data import format_of, open_model, page_prompt
from tunebook.recipes.any_vlm.evaluate import load_model
from tunebook.vlm import Exchanges, PageReader, TextSample
from tunebook.vlm.generation.stream import generate_rows
from tunebook.vlm.inputs.samples import FEATURES

MODEL = "ibm-granite/granite-docling-258M"
Outputs = list[list[int]]


class EncodedPages(Exchanges):
    """Their tokens and features are those of the stock processor and the stock vision encoder."""

    samples: list[TextSample]

    def encode_all(self, stock: Any, folder: Path) -> None:
        self.samples = []
        for index in track(range(len(self)), "encoding", len(self)):
            if not (path := folder / f"page-{index}.pt").exists():
                torch.save(self._encoded(stock, index), path)
            (ids, features), own = torch.load(path), super().load(index, 0)
            assert own.input_ids.equal(ids), "the recipe and the stock processor write different prompts"
            self.samples.append(replace(own, media={FEATURES: features}, branches=frozenset()))

    def _encoded(self, stock: Any, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        [image] = self.load_images(self.records[index], 0)
        content = [{"type": "image", "image": image}, {"type": "text", "text": page_prompt(self.model)}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.model.processor.apply_chat_template([{"role": "user", "content": content}], **options)
        output = stock.model.get_image_features(
            inputs["pixel_values"], inputs["pixel_attention_mask"], return_dict=True
        )
        return inputs["input_ids"][0], torch.cat([*output.pooler_output]).flatten(0, -2)

    def load(self, index: int, epoch: int) -> TextSample:
        return self.samples[index]


def with_tunebook(
    loaded: Any, pages: EncodedPages, indices: Sequence[int], rows: int | None = None, **options: Any
) -> Outputs:
    config = replace(pages.config, eval_batch_size=rows)
    generator = partial(PageReader(pages.decode, config).generator(pages, None), **options)
    parts = generate_rows(loaded, pages, indices, config, generator, lambda _, outputs: outputs[0].tokens)
    return [tokens for _, tokens in sorted(item for part in parts for item in part.items())]


def with_transformers(stock: Any, pages: EncodedPages, size: int) -> Outputs:
    """Prompts of like length share a batch."""
    order, outputs = sorted(pages.samples, key=lambda sample: sample.tokens), {}
    for batch in (order[start : start + size] for start in range(0, len(order), size)):
        ids = pad_sequence([each.input_ids for each in batch], True, -1, padding_side="left")
        embeddings = stock.get_input_embeddings()(ids.clamp(min=0))
        embeddings[ids == stock.config.image_token_id] = torch.cat([each.media[FEATURES] for each in batch])
        options = {"max_new_tokens": pages.config.max_new_tokens, "do_sample": False, "use_cache": True}
        written = stock.generate(inputs_embeds=embeddings, attention_mask=(ids >= 0).long(), **options)
        for sample, tokens in zip(batch, written.tolist(), strict=True):
            outputs[sample.index] = [*takewhile(lambda token: token not in pages.stop_tokens, tokens)]
    return [tokens for _, tokens in sorted(outputs.items())]


def with_llama_cpp(url: str, pages: EncodedPages, lengths: dict[int, int], at_once: int) -> Outputs:
    """It takes no features, so it gets prompts of as many tokens, and writes as many. The time is the same."""

    def ask(index: int) -> list[int]:
        body = {"prompt": pages.samples[index].input_ids.tolist(), "n_predict": lengths[index], "temperature": 0}
        body |= {"ignore_eos": True, "cache_prompt": False, "return_tokens": True}
        return urllib3.request("POST", f"{url}/completion", json=body, timeout=None).json()["tokens"]

    with ThreadPoolExecutor(at_once) as pool:
        return [*pool.map(ask, lengths)]


def page_files() -> list[Path]:
    root = required_data()
    receipts = [root / "ocr/sroie" / row["image"] for row in read_rows(root / "ocr/sroie/pages_test.jsonl")]
    return [*sorted((root / "ocr/pdf_pages/pdfs").iterdir()), *receipts]


def measure(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    files = page_files()
    write_rows(folder / "pages.jsonl", [{"image": str(file)} for file in files])
    settings = {"max_new_tokens": options.max_new_tokens, "retry_loops": False, "num_workers": 0, "device": "cpu"}
    config = Config(load=MODEL, data_path=folder / "pages.jsonl", **settings)
    described, source = open_model(config)
    pages = EncodedPages(format_of(described).open_unlabelled(config), described, config, training=False)
    stock = AutoModelForImageTextToText.from_pretrained(source.folder, dtype=torch.float32)
    pages.encode_all(stock, folder)
    ours, results = partial(with_tunebook, load_model(described, source, config), pages), {}

    def run(name: str, work: Callable[[], Outputs]) -> Outputs:
        start, outputs = time.perf_counter(), work()
        results[name] = {"seconds": time.perf_counter() - start, "outputs": outputs}
        print(f"{name}: {results[name]['seconds']:.1f} s for {sum(map(len, outputs))} tokens", flush=True)
        return outputs

    def check(name: str, work: Callable[[], Outputs], indices: Sequence[int]) -> None:
        if different := [files[n].name for n, own in zip(indices, run(name, work), strict=True) if own != expected[n]]:
            print(f"  other tokens than tunebook's for {', '.join(different)}")

    everything = range(len(files))
    expected = run("all pages, tunebook", lambda: ours(everything))
    # A loop is easy to guess, and would flatter the drafts.
    pdfs = [n for n in everything if files[n].suffix == ".pdf" and not loops(pages.decode(expected[n]))]
    for size in options.batch_sizes:
        check(
            f"all pages, transformers in batches of {size}", partial(with_transformers, stock, pages, size), everything
        )
    check("PDFs one at a time, with drafts", lambda: ours(pdfs, 1), pdfs)
    check("PDFs one at a time, without drafts", lambda: ours(pdfs, 1, drafts=False), pdfs)
    if url := options.llama_cpp:
        slots = urllib3.request("GET", f"{url}/props").json()["total_slots"]
        for name, indices, at_once in [("all pages", everything, slots), ("PDFs one at a time", pdfs, 1)]:
            lengths = {n: len(expected[n]) for n in indices}
            run(f"{name}, llama.cpp", partial(with_llama_cpp, url, pages, lengths, at_once))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the times and the outputs here")
    parser.add_argument("--inputs", type=Path, help="keep the pages' features here")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[16], help="for transformers")
    parser.add_argument("--llama-cpp", metavar="URL", help="of an idle llama-server that has this model in f32")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with inputs_folder(options.inputs, "reading") as folder, torch.no_grad():
        results = measure(folder, options)
    if options.json:
        options.json.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
