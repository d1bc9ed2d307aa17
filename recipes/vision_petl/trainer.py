"""Training, top to bottom. Every rank runs all of it."""

from dataclasses import replace

import torch
from torch.nn import functional

from tunebook.core.data.batches import Batches, MicroBatch
from tunebook.core.errors import InputError
from tunebook.core.model.parallel import replicate
from tunebook.core.training.run import open_run
from tunebook.core.training.step import TrainStep, build_optimizer
from tunebook.core.weights.source import Source, resolve_source

from . import demo
from .backbone import HEAD, Backbone
from .class_token import skip_unread_tokens
from .config import DEFAULT_EPOCHS, Config
from .data import NO_LABEL, PictureSample, Preprocessor, open_splits
from .evaluate import evaluate
from .export import export
from .freeze import GROUPS, freeze
from .methods import METHODS, Choice, choose_methods, default_rate
from .model import Logits, load_model, tuned_setup
from .probe import cache_features, collate
from .tiny import write_tiny


def train(config: Config) -> None:
    if config.merge:
        raise InputError("--merge belongs to the export verb: train first, then `export --load RUN --merge`")
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(demo.write_data, "train", "test")
        source = resolve_source(config, write_tiny, run.folder)
        preprocess = Preprocessor(config, source)
        dataset, held_out = open_splits(config, preprocess)
        choice = settle_methods(config, source, dataset.classes)
        config, head_factor = settle_defaults(config, choice)
        batches = Batches(dataset, config)
        run.describe(config, source, batches, evaluates=held_out is not None, identity={"--method": choice})

        loaded = load_model(config, source, dataset.classes, choice)
        model = loaded.model
        freeze(model, choice, config)
        skip_unread_tokens(Backbone(model))
        optimizer = build_optimizer(
            model, config, loaded.dtype, rate_factor=lambda name: head_factor if name.startswith(HEAD) else 1
        )
        logits = replicate(Logits(model))
        blocks = [*Backbone(model).blocks, model.classifier]
        step = TrainStep(logits, optimizer, config, batches.total_steps, loaded.dtype, blocks=blocks)
        cache_features(loaded, source, [dataset, held_out], config)

        def loss_sum(micro_batch: MicroBatch[PictureSample]) -> torch.Tensor:
            inputs, labels = collate(loaded, dataset, micro_batch)
            return functional.cross_entropy(logits(inputs), labels, ignore_index=NO_LABEL, reduction="sum")

        steps_done = run.start(step, GROUPS, loaded.tuning, also_keep=loaded.changed)
        if held_out and run.evaluation_due(steps_done):
            run.log_evaluation(steps_done, evaluate(loaded, held_out, config))
        for batch in batches.after(steps_done):
            run.log_step(batch, step(batch, loss_sum))
            if held_out and run.evaluation_due(batch.step, also=batch.ends_epoch and config.eval_each_epoch):
                run.log_evaluation(batch.step, evaluate(loaded, held_out, config))
            if run.save_if_due(batch.step):
                return

        export(loaded, preprocess, run.export_folder, run.choose_weights())
        run.finish(evaluate(loaded, held_out, config) if held_out else None)
        if is_demo:
            demo.suggest_next(config)


def settle_methods(config: Config, source: Source, classes: list[str]) -> Choice:
    """The flags' methods, or those of a loaded run, which then goes on with the same classes."""
    if not source.tuning:
        return choose_methods(config.method, config.size)
    tuned_classes, choice = tuned_setup(source)
    if tuned_classes != classes or (config.method and choose_methods(config.method, config.size) != choice):
        raise InputError(
            f"{source.name} was tuned with {choice} on {len(tuned_classes)} classes, and can only go on with the same. "
            "Load its backbone instead, or its `export --merge`"
        )
    return choice


def settle_defaults(config: Config, choice: Choice) -> tuple[Config, float]:
    """The config with the methods' defaults filled in, and the head's learning rate as a multiple of --lr."""
    lr = default_rate(choice) if config.lr is None else config.lr
    usual_head_lr = lr if list(choice) == ["linear"] else METHODS["linear"].lr
    head_lr = usual_head_lr if config.head_lr is None else config.head_lr
    epochs = None if config.train_iters else config.epochs or DEFAULT_EPOCHS
    return replace(config, lr=lr, head_lr=head_lr, epochs=epochs), head_lr / lr if lr else 0.0
