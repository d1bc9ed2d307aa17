"""A window as plain transformers takes it, as an independent reference."""

import torch


def inputs(window, longest_mention=30):
    found = {"input_ids": torch.tensor([window.input_ids.tolist()])}
    if mentions := window.entities.tolist():
        spans = [([*range(first, end)] + [-1] * longest_mention)[:longest_mention] for first, end, _ in mentions]
        found["entity_ids"] = torch.tensor([[entity for *_, entity in mentions]])
        found["entity_position_ids"] = torch.tensor([spans])
    return found
