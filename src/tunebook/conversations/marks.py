"""The fields by which a row or a turn says what is to be learned from it."""

from tunebook.conversations.values import as_switch, refuse, take_filled
from tunebook.core.errors import BadRow
from tunebook.data.fields import Fields, LeftOut

TURN_MARKS = ("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training")
SPAN_MARKS = ("train_detail", "training_detail")
ROW_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output", "non_preferred_completion")
TOKEN_LISTS = ("input_ids", "completion_mask", "assistant_masks")
ROW_MARKS = frozenset(("label", "kto_tag", "loss", *ROW_WEIGHTS, *REJECTED, *TOKEN_LISTS))

PARTLY = "turns the loss off for a part of an answer, but an answer is supervised whole or not at all"


def take_loss_mark(fields: Fields, names: tuple[str, ...] = TURN_MARKS) -> bool | None:
    """Whether the loss is on, or None if there is no mark. One mark that is off decides."""
    if not (marks := take_filled(fields, *names)):
        return None
    switches = {name: as_switch(value) for name, value in marks.items()}
    if False in switches.values():
        return False
    for name in (name for name, switch in switches.items() if switch is None):
        raise BadRow(
            f"its {name} is {marks[name]!r:.40}, but the loss can only be on (1) or off (0). "
            f"--ignore-fields {name} gives every answer the same weight"
        )
    return True


def take_answer_marks(turn: Fields) -> bool | None:
    refuse(turn, SPAN_MARKS, PARTLY)
    return take_loss_mark(turn)


def drop_other_marks(turn: Fields) -> None:
    """Of a turn that is not the assistant's."""
    if any(as_switch(value) is not False for value in take_filled(turn, *TURN_MARKS, *SPAN_MARKS).values()):
        turn.notes.append("ask for a loss on a turn that is not the assistant's, which gets none")


def check_row_marks(row: Fields) -> None:
    """Raises unless the row's answers are ones to imitate."""
    if rejected := take_filled(row, *REJECTED):
        raise BadRow(
            "it is a preference pair, which needs --objective dpo. To train on the chosen answer alone, "
            f"pass --ignore-fields {' '.join(rejected)} (and --columns THEIRS=chosen, if it has another name)"
        )
    refuse(row, TOKEN_LISTS, "belongs to a row that is already tokenised, but tokens are made from the text here")
    if take_loss_mark(row, ROW_WEIGHTS) is False:
        raise LeftOut("their weight is 0")
    if as_switch(row.get("loss")) is False:
        raise LeftOut("their loss is off")
    if take_loss_mark(row, ("kto_tag",)) is False:
        raise LeftOut("kto_tag marks their answer as bad")

    # `label` is also a common name for a class, which says nothing about the answer.
    verdict = as_switch(label := row.get("label"))
    if str(label).strip().lower() in ("true", "false"):
        del row["label"]
        if not verdict:
            raise LeftOut("a label of false marks their answer as bad (if it does not, pass --ignore-fields label)")
    elif verdict is False:
        raise BadRow(
            "its label is 0. If that marks a bad answer, --columns label=kto_tag leaves such rows out; "
            "if it is a class, pass --ignore-fields label"
        )
