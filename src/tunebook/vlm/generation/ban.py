"""A ban on repeating a run of tokens, applied on the device."""

from dataclasses import dataclass

import torch

NO_TOKEN = -1


@dataclass(frozen=True)
class Ban:
    """No run of `size` tokens comes twice among an output's last `window`, unless it ends in an `exempt` token."""

    size: int
    window: int
    exempt: frozenset[int] = frozenset()

    def penalties(self, recent: torch.Tensor, vocabulary: int) -> torch.Tensor:
        """[rows, V] to add to the scores, from the last tokens [rows, window] with NO_TOKEN before the first."""
        runs = recent.unfold(1, self.size, 1)  # [rows, runs, size]
        starts, ends = runs[..., :-1], runs[..., -1]
        is_banned = (starts == recent[:, None, self.window - self.size + 1 :]).all(dim=2) & (runs[..., 0] != NO_TOKEN)
        for token in self.exempt:
            is_banned &= ends != token
        penalties = torch.zeros(len(recent), vocabulary, device=recent.device)
        return penalties.scatter_add_(1, ends.clamp(min=0), torch.where(is_banned, -torch.inf, 0.0))
