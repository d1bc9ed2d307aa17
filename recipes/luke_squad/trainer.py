"""Training, top to bottom. Every rank runs all of it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tunebook import digest, log, read_json
from tunebook.data import Batches, MicroBatch, note_losses
from tunebook.model import replicate
from tunebook.sources import Source, resolve_source
from tunebook.training import Evaluation, TrainStep, build_optimizer, open_run
from tunebook.weights import rehearse_export

from .config import Config
from .data import Window, Windows, open_splits
from .evaluate import evaluate
from .export import export
from .freeze import GROUPS, freeze
from .loss import span_losses
from .model.abstention import with_abstention
from .model.candidates import IDENTITY_KEY
from .model.loading import load_model
from .model.pretrained import describe_pretrained
from .model.tiny import write_tiny
from .scores.decode import USUAL_LENGTH
from .verbs import demo
from .verbs.card import write_card

ADAM_BETA1 = 0.9
RARE = 0.01  # of the training answers


def train(config: Config) -> None:
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(demo.write_data, "train.json", "test.json")
        source = resolve_source(config, write_tiny, run.folder)
        pretrained = describe_pretrained(config, source)
        config = with_windows_as_begun(config, run.folder)
        dataset, held_out = open_splits(config, pretrained, run.pinned_rows)
        batches = Batches(dataset, config, padded=True)
        loaded = load_model(config, source, pretrained, training=True)
        config = with_abstention(with_answers_of(dataset, config, source), source, pretrained, loaded)
        for windows in filter(None, (dataset, held_out)):
            windows.log_long_answers(config.max_answer_length)
        identity = {"--plain": config.plain, IDENTITY_KEY: digest(pretrained.candidates)}
        run.describe(config, source, batches, evaluates=held_out is not None, identity=identity)

        freeze(loaded.model, pretrained, config)
        betas = ADAM_BETA1, config.adam_beta2
        optimizer = build_optimizer(loaded.model, config, loaded.dtype, betas=betas, eps=config.adam_eps, groups=GROUPS)
        span_logits = replicate(loaded.span_logits())
        layers: Any = loaded.model.base_model.get_submodule(pretrained.family.layers)
        step = TrainStep(
            span_logits,
            optimizer,
            config,
            batches.total_steps,
            loaded.dtype,
            blocks=[*layers, loaded.model.qa_outputs],
            rate_factor=lambda number: 1.0 if config.bias_correction else undo_bias_correction(number, config),
        )

        def loss_sum(micro_batch: MicroBatch[Window]) -> torch.Tensor:
            inputs, targets = dataset.collate(micro_batch.samples, step.device)
            return note_losses(micro_batch.samples, span_losses(span_logits(inputs), targets))

        def score() -> Evaluation | None:
            return evaluate(loaded, held_out, config) if held_out else None

        def write_export(folder: Path, args: dict[str, Any]) -> None:
            export(loaded, pretrained, folder, config, args)

        rehearse_export(write_export)
        steps_done = run.start(step, GROUPS, also_keep=loaded.changed)
        run.evaluate_if_due(steps_done, score)
        for batch in batches.after(steps_done):
            run.log_step(batch, step(batch, loss_sum))
            if run.save_then_evaluate(batch.step, score):
                return

        write_export(run.export_folder, run.prepare_export())
        write_card(run.export_folder, source, config)
        run.finish(score())
        if is_demo:
            demo.suggest_next(config)


def with_answers_of(dataset: Windows, config: Config, source: Source) -> Config:
    """The model may give any answer that it is taught: the longest, and none. What --load brought along gives way."""
    limit, lengths = config.max_answer_length, dataset.answer_lengths
    longest = int(lengths.max(initial=USUAL_LENGTH))
    if limit is None or (limit == source.trained_with("max_answer_length") and (lengths > limit).any()):
        are_long_ones_rare = 0 < (lengths > USUAL_LENGTH).sum() <= RARE * len(lengths)
        config = replace(config, max_answer_length=None if are_long_ones_rare else longest)
        log.info("answers may have %s tokens (--max-answer-length)", config.max_answer_length or "any number of")
    if config.squad_version in ("auto", source.trained_with("squad_version")) and dataset.has_unanswerable:
        config = replace(config, squad_version="2.0")
    return config


def with_windows_as_begun(config: Config, folder: Path) -> Config:
    """A run that began without --negative-ratio keeps its windows, whatever its preset says now."""
    is_resumed = any(folder.glob("checkpoints/step-*")) and (folder / "args.json").is_file()
    if (
        is_resumed
        and config.negative_ratio
        and read_json(folder / "args.json")["settings"].get("negative_ratio") is None
    ):
        log.info("--negative-ratio stays unset, as this run began")
        return replace(config, negative_ratio=None)
    return config


def undo_bias_correction(step: int, config: Config) -> float:
    """torch's AdamW always corrects its moments; this factor on the learning rate cancels that."""
    return (1 - ADAM_BETA1**step) / math.sqrt(1 - config.adam_beta2**step)
