"""What a setting says about itself in its `Annotated` type: which verbs read it, and what it affects."""

import enum
import inspect
from functools import cache
from typing import Any


class UsedBy:
    """In a setting's `Annotated` type: the verbs that read it. Others hide it from --help, and warn if it is given."""

    def __init__(self, *verbs: str) -> None:
        self.verbs = verbs


ANY_VERB = UsedBy("train", "eval", "predict", "export", "check", "plan")
TRAINING = UsedBy("train")
PLANNING = UsedBy("train", "plan")
RUNNING = UsedBy("train", "eval", "predict")
RUNNING_AND_PLAN = UsedBy("train", "eval", "predict", "plan")
READING = UsedBy("train", "eval", "predict", "check", "plan")
LOADING = UsedBy("train", "eval", "predict", "export")
COMMON = "most jobs need it, so --help shows it"
PRIVATE = "it may hold a path, so no export or tracker gets it"
FROM_DATA = "unless a flag gives it, here or in the run that --load names, each training run decides it anew"


class Affects(enum.Flag):
    """In a setting's `Annotated` type. Resuming, --load, caches and cards go by it."""

    # What the model is given, such as a prompt. An export records it, and a finished run refuses another value.
    INPUT = enum.auto()
    # How answers are made or judged, such as their length. An export records it, but training never reads it.
    ANSWERS = enum.auto()
    # What the same weights compute, though each command chooses it anew. Kept results depend on it.
    OUTPUTS = enum.auto()
    # What a score means. --export-best does not compare scores across a change in it.
    SCORES = enum.auto()
    # What training learns. The model card shows it.
    WEIGHTS = enum.auto()
    # It suits the machine or the moment, so a resumed run takes it from its command and not from its record.
    JOB = enum.auto()

    INHERITED = INPUT | ANSWERS  # --load of a tuned model brings these along.


Group = tuple[str, UsedBy, Affects]  # a heading in --help, and the marks of its settings that have none of their own
RECIPE_GROUP: Group = "this recipe", ANY_VERB, Affects(0)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_switch(kind: Any) -> bool:
    """Whether a setting of this type is given as --name or --no-name."""
    return kind is bool or kind == bool | None


def declaring(config_type: type, name: str) -> list[type]:
    """The classes that declare a setting, the last word first."""
    return [owner for owner in config_type.__mro__ if name in _types_in(owner)]


@cache
def _types_in(owner: type) -> dict[str, Any]:
    return inspect.get_annotations(owner, eval_str=True)


def group_of(config_type: type, name: str) -> Group:
    owners = [owner for owner in declaring(config_type, name) if "GROUP" in vars(owner)]
    return vars(owners[-1])["GROUP"] if owners else RECIPE_GROUP


def marks_of(config_type: type, name: str) -> list[object]:
    """The first of each kind counts."""
    types = [_types_in(owner)[name] for owner in declaring(config_type, name)]
    return [*(mark for kind in types for mark in getattr(kind, "__metadata__", ())), *group_of(config_type, name)[1:]]


def uses(config_type: type, verb: str, name: str) -> bool:
    like = getattr(config_type, "OWN_VERBS", {}).get(verb, verb)
    own = next(mark for mark in marks_of(config_type, name) if isinstance(mark, UsedBy))
    return like not in ANY_VERB.verbs or not {verb, like}.isdisjoint(own.verbs)


def effects_of(config_type: type, name: str) -> Affects:
    effects = next(mark for mark in marks_of(config_type, name) if isinstance(mark, Affects))
    # Users' copies of the recipes may name theirs in two lists. Ignoring those would change their predictions.
    if name in getattr(config_type, "INHERITED", ()) and not effects & Affects.INHERITED:
        return Affects.INPUT
    return effects | Affects.SCORES if name in getattr(config_type, "SCORING", ()) else effects
