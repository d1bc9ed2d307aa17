"""Generation with the model's own attention and cache, for a model that does not suit slots."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from tunebook.hardware import ranks
from tunebook.model.parallel import compute_device
from tunebook.signals import stop_signal
from tunebook.vlm.generation.choice import Choices, next_spots
from tunebook.vlm.generation.rows import Decoding, Row, rows_for
from tunebook.vlm.inputs.images import token_inputs
from tunebook.vlm.inputs.samples import TextSample, position_ids, prompt_of


def generate_padded(
    model: PreTrainedModel, samples: Sequence[TextSample], dtype: torch.dtype, decoding: Decoding
) -> list[Row]:
    """The finished rows, a second try after its first. Every rank must call this."""
    rows = rows_for(samples, decoding)
    _decode(model, samples, {row.place: row for row in rows}, dtype, decoding)
    again = [second_try for row in rows if (second_try := row.second_try())]
    if decoding.retry and any(ranks.gather(bool(again))):
        _decode(model, [row.sample for row in again] or samples[:1], dict(enumerate(again)), dtype, decoding)
    return rows + again


def _decode(
    model: PreTrainedModel, samples: Sequence[TextSample], rows: dict[int, Row], dtype: torch.dtype, decoding: Decoding
) -> None:
    """`rows` are by their place in the batch, which they leave when done. A rank with none left runs a dummy."""
    device, filler, prompts = compute_device(model), min(decoding.stop_tokens), [*map(prompt_of, samples)]
    input_ids = pad_sequence([each.input_ids for each in prompts], True, filler, padding_side="left")
    mask = pad_sequence([torch.ones_like(each.input_ids) for each in prompts], True, padding_side="left")
    positions = pad_sequence([each.positions.T for each in prompts], True, padding_side="left").permute(2, 0, 1)
    inputs, cache = token_inputs(model, prompts, input_ids, dtype), DynamicCache(config=model.config.get_text_config())
    while True:
        inputs["position_ids"] = position_ids(positions.contiguous().to(device))
        if not mask.all():  # Without a mask, attention takes its fastest kernel and builds no T x T matrix.
            inputs["attention_mask"] = mask.to(device)
        logits = model(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1]
        if rows:
            (choices := Choices(next_spots([*rows.values()]), decoding)).choose(logits[[*rows]])
            choices.hand_over()
        rows = {place: row for place, row in rows.items() if not row.done}
        unfinished, signals = ranks.sum_over_ranks(torch.tensor([len(rows), stop_signal()]))
        if signals:
            ranks.stop_if_asked()
        if not unfinished:
            return

        if len(kept := [*rows] or [0]) < len(mask):
            cache.batch_select_indices(torch.tensor(kept, device=device))
        rows, mask = dict(enumerate(rows.values())), torch.cat([mask[kept], mask.new_ones(len(kept), 1)], dim=1)
        # Text goes on from the largest position so far, on every axis.
        positions = (positions[:, kept].amax(dim=(0, 2), keepdim=True) + 1).expand(len(positions), -1, -1)
        inputs = {"input_ids": torch.tensor([row.tokens[-1:] for row in rows.values()] or [[filler]], device=device)}
