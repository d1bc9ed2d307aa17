"""Draws the outputs for a step's prompts, with the weights that are being trained."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tunebook.data.samples import Batch
from tunebook.training.evaluation_pass import evaluating
from tunebook.vlm.generation.cached_passes import takes_slots
from tunebook.vlm.generation.engine import Engine
from tunebook.vlm.generation.padded import generate_padded
from tunebook.vlm.generation.rows import Decoding, Generated, Row
from tunebook.vlm.inputs.samples import STAND_IN, MakeDummy, TextSample, with_stand_in
from tunebook.vlm.loaded import Loaded
from tunebook.vlm.passes import with_features
from tunebook.vlm.vision_cache import trained_vision_weights


def draw_outputs(
    loaded: Loaded, batch: Batch[TextSample], stand_in: MakeDummy, decoding: Decoding, draws: int, most_rows: int | None
) -> list[tuple[TextSample, list[Generated]]]:
    """This rank's samples, each with a frozen vision encoder's features, and its outputs. Every rank must call this."""
    samples = [sample for micro_batch in batch.micro_batches for sample in micro_batch.samples]
    encoded: dict[int, TextSample] = {}

    def copies() -> Iterator[list[TextSample]]:
        for micro_batch in batch.micro_batches:
            # A row that comes twice in a step has the same outputs both times, on whichever ranks.
            new = {sample.index: sample for sample in micro_batch.samples if sample.index not in encoded}
            own = with_features(loaded, with_stand_in(replace(micro_batch, samples=[*new.values()]), stand_in))
            encoded.update({sample.index: sample for sample in own})
            yield [sample for sample in own for _ in range(1 if sample.index == STAND_IN else draws)]

    rows: list[Row] = []
    with evaluating(loaded.model, loaded.dtype):
        if takes_slots(loaded.model):
            engine = Engine(loaded.model, loaded.dtype, decoding, most_rows)
            engine.expect(max((sample.prompt_length for sample in samples), default=0), draws * len(samples))
            rows += [row for own in copies() for finished in engine.add(own) for row in finished]
            rows += [row for finished in engine.finish() for row in finished]
        else:
            rows += [row for own in copies() for row in generate_padded(loaded.model, own, loaded.dtype, decoding)]

    outputs = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.draw):
        outputs[row.sample.index].append(row.output())
    needs_pixels = bool(trained_vision_weights(loaded.model))
    return [(sample if needs_pixels else encoded[sample.index], outputs[sample.index]) for sample in samples]
