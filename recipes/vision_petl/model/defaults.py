"""Fills in what the flags leave open: the methods, their learning rates and the epochs."""

from dataclasses import replace

from tunebook import InputError
from tunebook.sources import Source

from ..config import DEFAULT_EPOCHS, MULTI_LABEL_SCORES, ONE_LABEL_SCORES, Config
from .backbone import describe
from .loading import tuned_setup
from .methods import METHODS, Choice, choose_methods, default_rate, require_possible


def settle_methods(config: Config, source: Source, classes: list[str]) -> Choice:
    """The flags' methods, or those of a loaded run, which then goes on with the same classes."""
    if not source.tuning:
        choice = choose_methods(config.method, config.size)
        require_possible(describe(source.folder).model_type, choice)
        return choice
    tuned_classes, choice = tuned_setup(source)
    if tuned_classes != classes or (config.method and choose_methods(config.method, config.size) != choice):
        raise InputError(
            f"{source.name} was tuned with {choice} on {len(tuned_classes)} classes, and can only go on with the same. "
            "Load its backbone instead, or its `export --merge`"
        )
    return choice


def settle_defaults(config: Config, choice: Choice) -> tuple[Config, float]:
    """The config with the methods' defaults filled in, and the head's learning rate as a multiple of --lr."""
    if config.export_best in (ONE_LABEL_SCORES if config.multi_label else MULTI_LABEL_SCORES):
        raise InputError(
            f"there is no {config.export_best} {'with' if config.multi_label else 'without'} --multi-label"
        )
    lr = default_rate(choice) if config.lr is None else config.lr
    usual_head_lr = lr if list(choice) == ["linear"] else METHODS["linear"].lr
    head_lr = usual_head_lr if config.head_lr is None else config.head_lr
    epochs = None if config.train_iters else config.epochs or DEFAULT_EPOCHS
    # A rate that follows --lr is not recorded, so that it follows a resumed run's too.
    recorded = config.head_lr if list(choice) == ["linear"] else head_lr
    return replace(config, lr=lr, head_lr=recorded, epochs=epochs), head_lr / lr if lr else 0.0
