"""Training, top to bottom. Every rank runs all of it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunebook.core.data import Batch, Batches, MicroBatch, rows_used
from tunebook.core.sources import resolve_source
from tunebook.core.training import Evaluation, TrainStep, build_optimizer, open_run
from tunebook.core.vlm import (
    Preference,
    Routing,
    TextSample,
    both_answers,
    cache_vision,
    next_token_loss,
    token_log_probabilities,
    with_stand_in,
)
from tunebook.core.weights import Tuned, rehearse_export

from . import demo
from .balance import balancing_penalty, find_routers
from .card import write_card
from .config import Config
from .data import open_splits
from .evaluate import evaluate
from .export import export
from .freeze import GROUPS
from .model import load_model, units
from .source import load_processor
from .tiny import write_tiny


def train(config: Config) -> None:
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(demo.write_data, "train.jsonl", "test.jsonl")
        source = resolve_source(config, write_tiny, run.folder)
        processor = load_processor(config, source)
        dataset, held_out = open_splits(config, processor)
        batches = Batches(dataset, config)
        identity, used = {"--objective": config.objective}, rows_used(dataset.records, config)
        run.describe(config, source, batches, evaluates=held_out is not None, identity=identity, rows_used=used)

        loaded = load_model(config, source, processor, training=True, data=(dataset, held_out))
        model = loaded.model
        cache_vision(model, loaded.dtype, source, [dataset, held_out], config, changed=loaded.changed)
        optimizer = build_optimizer(model, config, loaded.dtype, groups=GROUPS)
        step = TrainStep(model, optimizer, config, batches.total_steps, loaded.dtype, blocks=units(model))
        routers = find_routers(model) if config.router_aux_loss else []
        preference = Preference(loaded, run, batches, held_out, config) if config.trains_on_pairs else None

        def loss_sum(batch: Batch[TextSample], micro_batch: MicroBatch[TextSample]) -> torch.Tensor:
            samples = both_answers(with_stand_in(micro_batch, dataset.stand_in))
            routing = Routing(model, samples)
            with routing.recording(routers, with_logits=True):
                if preference:
                    loss = preference.loss_sum(micro_batch.samples, token_log_probabilities(loaded, samples))
                else:
                    loss = next_token_loss(model, samples, loaded.dtype)
            if routers and micro_batch.samples:  # The step divides by its count, and this is a mean over its answers.
                answers = batch.samples * (2 if preference else 1)
                loss = loss + config.router_aux_loss * batch.count / answers * balancing_penalty(routing)
            return loss

        def score(most_generated: int | None = config.eval_generate) -> Evaluation | None:
            evaluation = evaluate(loaded, held_out, config, most_generated=most_generated) if held_out else None
            return preference.with_held_out(evaluation) if preference and evaluation else evaluation

        def write_export(folder: Path, args: dict[str, Any]) -> None:
            export(Tuned.in_memory(model, loaded.changed), loaded.lora, source, folder, config, args)

        rehearse_export(write_export)
        steps_done = run.start(step, GROUPS, loaded.lora, also_keep=loaded.changed)
        run.evaluate_if_due(steps_done, score)
        for batch in batches.after(steps_done, padded=loaded.padded):
            metrics = step(batch, partial(loss_sum, batch))
            run.log_step(batch, preference.end_step(metrics) if preference else metrics)
            if run.save_then_evaluate(batch.step, score):
                return

        write_export(run.export_folder, run.prepare_export())
        write_card(run.export_folder, source, config)
        run.load_export()
        run.finish(score(most_generated=None))
        if is_demo:
            demo.suggest_next(config)
