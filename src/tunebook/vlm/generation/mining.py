"""The `pairs` verb: the model answers its training data, and its worst answer to a row becomes the rejected one."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from tunebook.console import track
from tunebook.core.errors import BadRow, InputError, log
from tunebook.core.files import digest, json_line, new_file, require_inside
from tunebook.data.fields import Fields
from tunebook.data.formats.pdf_tiff import DocumentPage
from tunebook.data.media import Media, media_digest
from tunebook.data.opening import open_without_held_out
from tunebook.data.reader import Reader
from tunebook.data.rows import Row
from tunebook.data.selection import Selection
from tunebook.hardware import ranks
from tunebook.journal import Journal
from tunebook.results import require_free
from tunebook.scorers.judge import Judge
from tunebook.settings.language import PreferenceConfig
from tunebook.settings.rewards import RewardConfig
from tunebook.sources.models import Source
from tunebook.sources.run_files import is_run
from tunebook.vlm.generation.grammar import grammar_for
from tunebook.vlm.generation.rows import Generated
from tunebook.vlm.generation.stream import generate_rows
from tunebook.vlm.inputs.lengths import with_room_for_answers
from tunebook.vlm.inputs.samples import TextSample
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.vision_cache import cache_vision

T = TypeVar("T")

PAIRS_FILE, MEDIA_FOLDER = "pairs.jsonl", "media"


@dataclass(frozen=True)
class Output:
    text: str
    stopped: bool  # false if it reached the length cap, or was given up


@dataclass(frozen=True, kw_only=True)
class Miner(Generic[T]):
    """What a recipe tells `mine_pairs`. T is its record."""

    reader: Reader[T]  # It must also take the pairs that are written.
    # Samples as for evaluation, with `identify`.
    make_dataset: Callable[[Selection[T]], Any]
    load_model: Callable[[Any], Loaded]  # given that dataset
    # Is called as `generate` is, without `stop_tokens`.
    generate: Callable[..., list[Generated]]
    decode: Callable[[list[int]], str]
    # How bad an output is. 0 is right.
    badness: Callable[[T, Output], float]
    # The row of a pair. The function turns an image into the value that names it.
    as_pair: Callable[[T, Output, Callable[[Media], Any]], Row]
    # With --metric, this takes the place of `badness`.
    judge: Callable[[Selection[T]], Judge] | None = None


def mine_pairs(miner: Miner[Any], config: PreferenceConfig, source: Source) -> None:
    """Every rank must call this."""
    folder = config.output_folder()
    ranks.on_main(partial(_require_place, folder))
    dataset = miner.make_dataset(open_without_held_out(config, miner.reader))
    config = with_room_for_answers(config, dataset)
    has_metric = isinstance(config, RewardConfig) and config.metric
    if judge := miner.judge(dataset.records) if miner.judge and has_metric else None:
        judge.rehearse(training=False)
        if not judge.has_references:
            raise InputError("pairs takes each row's reference as the chosen answer, so every row needs one")

    with ExitStack() as stack:
        work: list[_Work] = []  # on rank 0

        def begin() -> list[int]:
            keys = _keys(dataset, config, source)
            work.append(_Work(miner, dataset, stack.enter_context(Journal(folder)), keys, folder, judge))
            return work[0].unanswered()

        if unanswered := ranks.on_main(begin):
            loaded = miner.load_model(dataset)
            cache_vision(loaded.model, loaded.dtype, source, [dataset], config, changed=loaded.changed)
            for rows in _answer(miner, loaded, dataset, unanswered, config):
                for own in work:
                    own.add(rows)
        ranks.on_main(lambda: work[0].finish())


def _require_place(folder: Path) -> None:
    if is_run(folder):
        raise InputError(f"--save {folder} is a run, whose results must stay. Name another, such as {folder / 'pairs'}")
    require_free(folder, [PAIRS_FILE])
    require_inside(folder, folder / MEDIA_FOLDER)


def _keys(dataset: Any, config: PreferenceConfig, source: Source) -> dict[int, str]:
    """For the journal, by index."""
    basis = digest(source.cache_key(config), dataset.fingerprint, config.deciding_outputs("pairs"))
    indices = track(range(len(dataset)), "listing rows", len(dataset))
    return {index: digest(basis, index, dataset.identify(index)[1]) for index in indices}


def _answer(
    miner: Miner[Any], loaded: Loaded, dataset: Any, indices: list[int], config: PreferenceConfig
) -> Iterator[dict[int, Row]]:
    def describe(_sample: TextSample, outputs: list[Generated]) -> Row:
        return {"outputs": [(miner.decode(each.tokens), each.stopped) for each in outputs]}

    sampling = config.with_sampling(config.temperature or 1.0)
    generator = partial(miner.generate, max_new_tokens=config.max_new_tokens, sampling=sampling, likeliest_first=True)
    if grammar := grammar_for(dataset, config):
        generator = partial(generator, grammar=grammar)
    return generate_rows(loaded, dataset, indices, config, generator, describe, draws=1 + config.draws)


@dataclass
class _Work:
    """The journal holds the outputs and not their scores, so another measure needs no new ones."""

    miner: Miner[Any]
    dataset: Any
    journal: Journal
    keys: dict[int, str]
    folder: Path
    judge: Judge | None

    def unanswered(self) -> list[int]:
        indices = [index for index, key in self.keys.items() if key not in self.journal]
        if len(indices) < len(self.keys):
            log.info(
                "resuming: %d of %d row(s) have been answered before", len(self.keys) - len(indices), len(self.keys)
            )
        return indices

    def add(self, rows: dict[int, Row]) -> None:
        self.journal.add({self.keys[index]: row for index, row in rows.items()})

    def finish(self) -> None:
        counts = Counter[str]()
        self.journal.write_lines(PAIRS_FILE, self._pairs(counts))
        made = counts["greedy"] + counts["sampled"]
        log.info("%d of %d row(s) gave a pair, in %s", made, len(self.keys), self.folder / PAIRS_FILE)
        log.info(
            "the rejected answer is the likeliest one in %d, and a sampled one in %d",
            counts["greedy"],
            counts["sampled"],
        )
        log.info("%d row(s) were answered rightly every time", counts["right"])
        if counts["unusable"]:
            causes = "empty, malformed, or cut off by --max-new-tokens while reasoning"
            log.warning("the wrong answers to %d row(s) gave no pair: they were %s", counts["unusable"], causes)
        if counts["skipped"]:
            log.warning("%d row(s) could not be loaded; the warnings above say why", counts["skipped"])

    def _pairs(self, counts: Counter[str]) -> Iterator[Row]:
        for index, key in track(self.keys.items(), "choosing the worst answers", len(self.keys)):
            outcome, row = (
                self._choose(index, self.journal[key]["outputs"]) if key in self.journal else ("skipped", None)
            )
            counts[outcome] += 1
            if row:
                yield {"id": self.dataset.records.id(index), **row}

    def _choose(self, index: int, stored: list[tuple[str, bool]]) -> tuple[str, Row | None]:
        record, outputs = self.dataset.records[index], [Output(*each) for each in stored]
        badness = {
            each: self.judge.badness(index, each.text, each.stopped) if self.judge else self.miner.badness(record, each)
            for each in dict.fromkeys(outputs)
        }
        wrong = sorted((output for output in badness if badness[output] > 0), key=lambda output: -badness[output])
        for output in wrong:
            with suppress(BadRow):  # Training must be able to read it.
                row = self.miner.as_pair(record, output, self._name)
                if self.miner.reader.parse(Fields(json.loads(json_line(row)), self.folder)).rejected is not None:
                    return "greedy" if output == outputs[0] else "sampled", row
        return "unusable" if wrong else "right", None

    def _name(self, media: Media) -> Any:
        """An image that is no file of its own becomes one beside the pairs."""
        if isinstance(media, DocumentPage):
            return {"path": self._name(media.file), "page": media.number}
        if isinstance(media, Path):
            return str(media.absolute())
        path = self.folder / MEDIA_FOLDER / media_digest(media)[:32]
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with new_file(path) as hidden:
                hidden.write_bytes(media)
        return str(path.relative_to(self.folder))
