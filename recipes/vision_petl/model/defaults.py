"""Fills in what the flags leave open: the methods, their learning rates and the length of the run."""

from collections.abc import Callable
from dataclasses import replace

from tunebook import InputError, first_few, log
from tunebook.data import Batches
from tunebook.sources import Source

from ..config import DEFAULT_EPOCHS, LEAST_DEFAULT_STEPS, MULTI_LABEL_SCORES, ONE_LABEL_SCORES, Config
from ..data import Images
from .backbone import describe
from .loading import tuned_setup
from .methods import Choice, choose_methods, default_rate, require_possible


def settle_methods(config: Config, source: Source, classes: list[str]) -> Choice:
    """The flags' methods, or those of a loaded run, which goes on with its classes and any new ones."""
    if config.export_best in (ONE_LABEL_SCORES if config.multi_label else MULTI_LABEL_SCORES):
        raise InputError(
            f"there is no {config.export_best} {'with' if config.multi_label else 'without'} --multi-label"
        )
    if not source.tuning:
        choice = choose_methods(config.method, config.size)
        require_possible(describe(source.folder).model_type, choice)
        return choice
    tuned_classes, choice = tuned_setup(source)
    other_way = "load its backbone instead, or its `export --merge`"
    if config.method and choose_methods(config.method, config.size) != choice:
        raise InputError(f"{source.name} was tuned with {choice}, and can only go on with that. Otherwise {other_way}")
    if lacking := sorted({*tuned_classes} - {*classes}):
        raise InputError(
            f"the data has no images of {first_few(lacking)}, so {source.name} would unlearn them. To add a class, "
            f"give the earlier images too. For other classes, {other_way}"
        )
    if added := classes[len(tuned_classes) :]:
        log.info("the head keeps its %d classes, and gets %s", len(tuned_classes), first_few(added))
    return choice


def settle_length(config: Config, dataset: Images) -> tuple[Config, bool]:
    """The config with its length, and whether to evaluate after each epoch."""
    is_small = DEFAULT_EPOCHS * Batches(dataset, config).order.steps_per_epoch < LEAST_DEFAULT_STEPS
    if not (config.train_iters or config.epochs):
        config = (
            replace(config, train_iters=LEAST_DEFAULT_STEPS) if is_small else replace(config, epochs=DEFAULT_EPOCHS)
        )
    if is_small and config.train_iters == LEAST_DEFAULT_STEPS and config.eval_each_epoch:  # The epochs are many.
        return replace(config, eval_interval=config.eval_interval or LEAST_DEFAULT_STEPS // DEFAULT_EPOCHS), False
    return config, config.eval_each_epoch


def settle_rates(config: Config, choice: Choice, usual_head_rate: Callable[[bool], float]) -> tuple[Config, float]:
    """The config with its learning rates, and the head's as a multiple of --lr.

    `usual_head_rate` is told whether the head trains alone.
    """
    lr, head_lr = config.lr, config.head_lr
    if list(choice) != ["linear"]:
        head_lr = usual_head_rate(False) if head_lr is None else head_lr
    # A probe's rate is --lr. It is not recorded as --head-lr, so that it follows a resumed run's --lr too.
    elif lr is None and head_lr is None and not (config.train_part or config.freeze_cfg.train_part.backbone):
        lr = usual_head_rate(True)
    lr = default_rate(choice) if lr is None else lr
    return replace(config, lr=lr, head_lr=head_lr), (lr if head_lr is None else head_lr) / lr if lr else 0.0
