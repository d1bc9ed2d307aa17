"""Scorers take an output and its row, and give a number. The same ones serve evaluation, `pairs` and GRPO."""

from typing import TYPE_CHECKING

from tunebook.core.lazy import on_first_use

if TYPE_CHECKING:
    from tunebook.scorers.answer import Answer
    from tunebook.scorers.built_in import boxes_in, mismatch
    from tunebook.scorers.judge import Judge, take_scorer_fields

__all__ = ["Answer", "boxes_in", "mismatch", "Judge", "take_scorer_fields"]
__getattr__ = on_first_use(__name__)
