"""args.json: what a run is, whether a command continues it, and what has changed on the way."""

import dataclasses
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tunebook.console import USERS_TEXT, without_secrets
from tunebook.core.errors import InputError, log
from tunebook.core.files import FORMAT_VERSION, digest, file_digest, json_line
from tunebook.data.batches import Batches, micro_batch_size
from tunebook.data.pinned_rows import PinnedRows
from tunebook.hardware import ranks
from tunebook.settings.common import HUB_PREFIX, RunConfig, SavingSettings, Settings, StorageSettings
from tunebook.settings.marks import Affects, flag, uses
from tunebook.sources.hubs import commit_of
from tunebook.sources.models import Source
from tunebook.sources.run_files import SCORED_KEY, Args
from tunebook.sources.stored_settings import ROWS_KEY, is_partly_hidden, with_later_settings

LIBRARIES = ("tunebook", "torch", "transformers", "peft", "accelerate")
COMMANDS = ("pre_command", "post_command")  # They may hold any kind of secret.
LENGTHS = ("train_iters", "epochs")
BASE, SETUP = "base model", "processor or the adapter's config"
ENDED_KEY = "ended_at"  # the step at which --patience has ended it
GO_ON = "To go on from its weights in a new run, give it as --load and name a new --save"


def left_at_default(config: Settings) -> list[str]:
    """Ask before a recipe fills any in."""
    return ["lr"] * (getattr(config, "lr", 0) == getattr(config, "LORA_LR", None)) + [
        field.name
        for field in dataclasses.fields(config)
        if getattr(config, field.name)
        == (field.default_factory() if callable(field.default_factory) else field.default)
    ]


def describe_run(config: RunConfig, source: Source, batches: Batches[Any], identity: Mapping[str, Any]) -> Args:
    """Every rank must call this."""
    settings, data = _resolved_settings(config), batches.dataset.fingerprint
    loaded, adapted = ranks.on_main(lambda: (source.fingerprint(), source.without_adapters().fingerprint()))
    setup = ranks.on_main(lambda: source.setup_digest(config))
    args = {
        "format_version": FORMAT_VERSION,
        "recipe": config.recipe_name(),
        "settings": settings,
        "world_size": ranks.world_size(),
        "total_steps": batches.total_steps,
        "versions": {name: version(name) for name in LIBRARIES},
        "identity": {
            "training data": digest(data, config.data_weights) if set(config.data_weights) - {1} else data,
            BASE: loaded,
            SETUP: setup,
            **{flag(name): settings[name] for name in ("seed", "global_batch_size", "shuffle")},
            **_lora_identity(settings, source),
            **identity,
        },
        "loaded": without_secrets(source.name),
        "loaded_revision": source.revision,
        "hub_commit": commit_of(source.folder),
        "adapted_fingerprint": adapted,
        "own_processor": source.processor_folder(config) != source.folder,
        "sources": batches.mixture(),
        "result_files": config.RESULT_FILES,
    }
    return dict(json.loads(json_line(args)))


def _lora_identity(settings: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """A loaded adapter brings its own sizes. Early runs lack the later settings."""
    if "lora_rank" not in settings:
        return {}
    rank, identity = settings["lora_rank"], {"--quantize": settings.get("quantize", "none")}
    if source.tuning:
        return identity
    scale = {
        "--lora-alpha": float(settings["lora_alpha"] or 2 * rank),
        "--use-rslora": bool(settings.get("use_rslora")),
    }
    return identity | {"--lora-rank": rank} | (scale if rank else {})


def require_same_run(place: object, earlier: Args, args: Args, source: Source, *, any_base: bool) -> None:
    before = _lora_identity(earlier["settings"], source) | earlier["identity"]
    if any_base:
        before = {name: before[name] for name in before if name not in (BASE, SETUP)}
    elif source.has_fingerprint(before[BASE]):
        del before[BASE]
    differing = _differences(before, args["identity"])
    causes = [
        f"{name} was {json.dumps(old)} and is now {json.dumps(new)}" if name.startswith("--") else f"the {name} differs"
        for name, (old, new) in differing.items()
    ]
    if causes:
        is_reread = "training data" in differing and "recipe" not in earlier
        raise InputError(
            f"cannot resume {place}, which began with other settings: {'; '.join(causes)}. "
            + "This version of tunebook may also read or split the same files otherwise. " * is_reread
            + "--allow-other-base accepts a changed base model. " * bool(differing.keys() & {BASE, SETUP})
            + f"Repeat its command, or name a new place for a new run. {GO_ON}"
        )


def has_finished(earlier: Args, args: Args, step: int) -> bool:
    """After its last step, or where the same --patience has ended it."""
    is_same_rule = all(earlier["settings"].get(name) == args["settings"][name] for name in ("patience", "export_best"))
    return step == args["total_steps"] or (earlier.get(ENDED_KEY) == step and is_same_rule)


def require_same_input(earlier: Args, args: Args, config: RunConfig, step: int) -> None:
    """For a run with no step left, whose export would otherwise record what it was never trained with."""
    held = _settings_at(with_later_settings(type(config), earlier), args, step)[0]
    names = [name for name in config.affecting(Affects.WEIGHTS) if _only_trains(config, name) and name not in LENGTHS]
    names = [name for name in (*config.affecting(Affects.INPUT), *names) if name != "allow_overlap"]
    if changed := _differences(held, {name: args["settings"][name] for name in names}):
        causes = ", ".join(f"{flag(name)} {json.dumps(old, ensure_ascii=False)}" for name, (old, _) in changed.items())
        raise InputError(
            f"{config.save} has finished its training with {causes}, so no step is left for another value. {GO_ON}"
        )


def _settings_at(earlier: Args, args: Args, step: int) -> tuple[Args, list[Args]]:
    """With the changes up to it. What was changed for steps that have been lost since never held."""
    held, changes = dict(earlier["settings"]), list(earlier.get("changes", ()))
    held |= {name: "***" for name in COMMANDS if held.get(name)}
    while changes and changes[-1]["from_step"] > step:
        held |= {name: old for name, (old, _) in changes.pop()["settings"].items()}
    for name, now in args["settings"].items():
        # Earlier versions hid other parts of a URL.
        if is_partly_hidden(earlier, held.get(name)) and _hidden(held[name]) == _hidden(now):
            held[name] = now
    return held, changes


def continued(earlier: Args | None, args: Args, config: RunConfig, steps_done: int, pinned: PinnedRows) -> Args:
    """`args` with the run's history."""
    # A recipe that opens its data without the run's pinned rows is judged by its files.
    data: object = sorted(pinned.opened) or [file_digest(p) if p.is_file() else p for p in config.eval_data_paths]
    basis = digest(data, {name: args["settings"][name] for name in config.scoring()}, args[ROWS_KEY])
    if not (earlier and steps_done):
        return args | {"changes": [], "eval_sets": [basis]}

    earlier = with_later_settings(type(config), earlier)
    (held, changes), settings = _settings_at(earlier, args, steps_done), dict(args["settings"])
    held = _without_secrets(held, config)
    if is_finished := has_finished(earlier, args, steps_done):
        if idle := [name for name in _differences(held, settings) if _only_trains(config, name)]:
            log.warning("no step is left to train, so these have no effect: %s", ", ".join(map(flag, idle)))
            settings |= {name: held[name] for name in idle}
        args = args | {name: earlier[name] for name in ("world_size", "versions")}
    changed = _differences(held, settings)
    for name, (old, new) in changed.items():
        values = json.dumps(old), json.dumps(new)
        log.info("resuming with a change: %s was %s and is now %s", flag(name), *values, extra=USERS_TEXT)
    if changed:
        changes.append({"from_step": steps_done + 1, "settings": changed})

    known = [*earlier.get("eval_sets", [""])]
    if "recipe" not in earlier and not (pinned.has_new_data or changed.keys() & {"eval_data_path", *config.scoring()}):
        known[earlier.get("eval_set", 0)] = basis  # Earlier versions took the digest of other settings.
    if is_finished and config.export_best and "export_best" not in changed:
        basis = known[earlier.get("eval_set", 0)]  # Only the last step could be ranked anew, and would always win.
    eval_sets = [*known, *[basis] * (basis not in known)]
    unchanged = [name for name in earlier.get("defaults", held) if name not in changed]
    args = args | {"defaults": [*dict.fromkeys([*args["defaults"], *unchanged])], SCORED_KEY: earlier.get(SCORED_KEY)}
    return args | {"settings": settings, "changes": changes, "eval_sets": eval_sets, "eval_set": eval_sets.index(basis)}


def _only_trains(config: Settings, name: str) -> bool:
    is_bookkeeping = any(
        name == field.name for field in dataclasses.fields(SavingSettings) + dataclasses.fields(StorageSettings)
    )
    return not (is_bookkeeping or any(uses(type(config), verb, name) for verb in ("eval", "export")))


def _resolved_settings(config: RunConfig) -> dict[str, Any]:
    tokens = config.token_limit()
    limit = {"micro_batch_tokens": tokens} if tokens else {"micro_batch_size": micro_batch_size(config)}
    settings = dataclasses.asdict(config) | limit | {name: "***" for name in COMMANDS if getattr(config, name)}
    if config.processor_path and Path(config.processor_path).exists():
        settings["processor_path"] = Path(config.processor_path).absolute()
    return _without_secrets({name: _absolute(settings[name]) for name in settings if name != "undecided"}, config)


def _without_secrets(settings: Args, config: Settings) -> Args:
    """What the model is run with stays as it is: a URL in a prompt is text."""
    inherited = config.affecting(Affects.INHERITED)
    return {name: value if name in inherited else _hidden(value) for name, value in settings.items()}


def _absolute(value: Any) -> Any:
    if isinstance(value, tuple):
        return [*map(_absolute, value)]
    if isinstance(value, Path):
        return str(value).replace(HUB_PREFIX, "hf://") if str(value).startswith(HUB_PREFIX) else str(value.absolute())
    return value


def _hidden(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_hidden, value)]
    return without_secrets(value) if isinstance(value, str) else value


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (before[name], now[name]) for name in now if name in before and before[name] != now[name]}
