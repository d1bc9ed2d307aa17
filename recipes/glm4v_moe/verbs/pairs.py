"""The `pairs` verb."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tunebook import InputError
from tunebook.conversations import last_answer, pair_row, split_reasoning
from tunebook.data import Media, Row
from tunebook.scorers import mismatch
from tunebook.sources import resolve_source
from tunebook.vlm import Conversation, Miner, Output, generate, mine_pairs

from ..config import Config
from ..data import Conversations, load_processor
from ..inputs.boxes import answer_iou, with_boxes_written, without_box_tokens
from ..inputs.chat import Chat
from ..inputs.reader import make_reader
from ..inputs.scoring import judge_of
from ..inputs.turns import row_thinks
from ..model.parts import load_model
from ..model.tiny import tiny_writer

RIGHT_IOU = 0.75


def badness(conversation: Conversation, output: Output, *, fold_case: bool) -> float:
    """The measure: 0 for a right answer, up to 1 for a wrong one, and 2 for one that is wrong and does not stop."""
    turn = with_boxes_written(conversation).messages[last_answer(conversation)]
    answer, reference = (split_reasoning(text)[1] for text in (output.text, turn["content"]))
    if wanted := len(turn.get("tool_calls") or ()):  # Calls that differ as text may be equally good.
        calls = answer.count("<tool_call>")
        if output.stopped:
            return float(not calls)
        is_in_a_call = answer.count("</tool_call>") < calls <= wanted
        return 0.0 if is_in_a_call or (not calls and reference.startswith(answer)) else 2.0
    if output.stopped and (iou := answer_iou(answer, reference)) is not None:
        return 0.0 if iou >= RIGHT_IOU else 1 - iou
    answer, reference = (without_box_tokens(text.casefold() if fold_case else text) for text in (answer, reference))
    if not output.stopped:
        return 0.0 if reference.startswith(answer) else 2.0
    return mismatch(answer, reference)


def as_pair(conversation: Conversation, output: Output, name: Callable[[Media], Any], *, thinking: bool | None) -> Row:
    """The pair says in which mode it was answered, which its two answers might not show."""
    conversation = replace(conversation, thinking=row_thinks(conversation, thinking))
    return pair_row(with_boxes_written(conversation), output.text, name, is_cut=not output.stopped)


def run_pairs(config: Config) -> None:
    if config.question is not None or config.images:
        raise InputError("pairs needs answers to compare with, so it takes --data-path and not --question or --images")
    source = resolve_source(config, tiny_writer(config))
    processor = load_processor(config, source)
    chat = Chat(processor, thinking=config.thinking)
    miner = Miner(
        reader=make_reader(config),
        make_dataset=partial(Conversations, processor=processor, config=config, training=False),
        load_model=lambda dataset: load_model(config, source, training=False, data=(None, dataset)),
        generate=partial(generate, stop_tokens=chat.stop_tokens),
        decode=chat.encoder.decode,
        badness=partial(badness, fold_case=config.fold_case),
        as_pair=partial(as_pair, thinking=config.thinking),
        judge=partial(judge_of, config=config, chat=chat),
    )
    mine_pairs(miner, config, source)
