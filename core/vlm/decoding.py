"""Greedy decoding in which all ranks make the same calls, as a sharded model needs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from tunebook.core.hardware import ranks
from tunebook.core.model.parallel import compute_device
from tunebook.core.vlm.pictures import token_inputs
from tunebook.core.vlm.samples import STAND_IN, TextSample, position_ids

# Takes the tokens written so far [B, n] and the next scores [B, V]; transformers' logits processors fit.
ScoreFilter = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Generated:
    tokens: list[int]  # without the stop token
    stopped: bool  # false if it reached the length cap


def generate(
    model: PreTrainedModel,
    samples: Sequence[TextSample],
    dtype: torch.dtype,
    *,
    stop_tokens: Collection[int],
    max_new_tokens: int,
    score_filter: ScoreFilter | None = None,
) -> list[Generated]:
    """Continues each sample's prompt. Every rank must call this, inside `evaluating`."""
    device, stops = compute_device(model), sorted(stop_tokens)

    def left_padded(rows: list[torch.Tensor], value: int = 0) -> torch.Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")

    prompts = left_padded([sample.input_ids[: sample.prompt_length] for sample in samples], stops[0])
    tokens_in = token_inputs(model, samples, prompts, dtype)
    mask = left_padded([torch.ones(sample.prompt_length, dtype=torch.long) for sample in samples]).to(device)
    positions = left_padded([sample.positions.T[: sample.prompt_length] for sample in samples])
    positions = positions.permute(2, 0, 1).to(device)
    cache = DynamicCache(config=model.config.get_text_config())
    is_stop = torch.tensor(stops, device=device)
    done = torch.tensor([sample.index == STAND_IN for sample in samples], device=device)
    written = mask[:, :0]

    for _ in range(max_new_tokens):
        inputs = tokens_in | {"attention_mask": mask, "position_ids": position_ids(positions)}
        scores = model(**inputs, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1].float()
        if score_filter:
            scores = score_filter(written, scores)
        input_ids = scores.argmax(dim=-1).masked_fill(done, stops[0])[:, None]
        written = torch.cat([written, input_ids], dim=1)
        done |= torch.isin(input_ids[:, 0], is_stop)
        if not ranks.sum_over_ranks((~done).sum()):
            break
        mask = torch.cat([mask, torch.ones_like(input_ids)], dim=1)
        # Text goes on from the largest position so far, on every axis.
        positions = (positions.amax(dim=(0, 2), keepdim=True) + 1).expand(len(positions), -1, 1)
        tokens_in = {"input_ids": input_ids}

    results = []
    for tokens in written.tolist():
        end = next((position for position, token in enumerate(tokens) if token in stop_tokens), None)
        results.append(Generated(tokens[:end], stopped=end is not None))
    return results
