"""Training, top to bottom, and the `plan` verb. Every rank runs all of the former."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunebook.cli import show_command
from tunebook.data import Batches, MicroBatch, rows_used
from tunebook.training import Evaluation, TrainStep, build_optimizer, open_run
from tunebook.vlm import (
    Exchanges,
    Loaded,
    Policy,
    Preference,
    TextSample,
    both_answers,
    cache_vision,
    evaluate_pages,
    next_token_loss,
    plan_run,
    prepare,
    token_log_probabilities,
    with_stand_in,
)
from tunebook.weights import Tuned, rehearse_export

from .config import Config
from .data import format_of, open_model, open_splits, write_demo_data
from .export import export, write_card
from .freeze import freeze, groups_of
from .grpo import grpo_step


def loss_sum(
    micro_batch: MicroBatch[TextSample], *, loaded: Loaded, dataset: Exchanges, preference: Preference | None
) -> torch.Tensor:
    """The answers' cross-entropy, or a preference between two. The step divides it by the count over all ranks."""
    samples = both_answers(with_stand_in(micro_batch, dataset.stand_in))
    if preference:
        return preference.loss_sum(micro_batch.samples, token_log_probabilities(loaded, samples))
    return next_token_loss(loaded.model, samples, loaded.dtype)


def train(config: Config) -> None:
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(write_demo_data, "train.jsonl", "test.jsonl")
        stock, source = open_model(config, run.folder)
        if "lr" in config.left_to_data and (config.lora_rank or source.tuning):
            # The same step moves a wider layer's output further.
            width = stock.model_config.get_text_config().hidden_size
            config = replace(config, lr=config.lr_for_objective(min(1.5e-3, 0.8 / width)))
        dataset, held_out, config = open_splits(config, stock, source, run.pinned_rows)
        batches = Batches(dataset, config)
        identity, used = config.identity, rows_used(dataset.records, config)
        run.describe(config, source, batches, evaluates=held_out is not None, identity=identity, rows_used=used)

        parts = stock.parts(freeze)
        loaded = prepare(stock.model_config, parts, config, source, training=True, data=(dataset, held_out))
        model, groups = loaded.model, groups_of(loaded.model)
        cache_vision(model, loaded.dtype, source, [dataset, held_out], config, changed=loaded.changed, batches=batches)
        optimizer = build_optimizer(model, config, loaded.dtype, groups=groups)
        step = TrainStep(model, optimizer, config, batches.total_steps, loaded.dtype, blocks=parts.units(model))
        preference = Preference(loaded, run, batches, held_out, config) if config.trains_on_pairs else None
        policy = (
            Policy(loaded, run, batches, format_of(stock).judge(dataset.records, config)) if config.reinforces else None
        )
        objective = partial(loss_sum, loaded=loaded, dataset=dataset, preference=preference)

        def score(most_generated: int | None = config.eval_generate) -> Evaluation | None:
            if not held_out:
                return None
            evaluation = evaluate_pages(format_of(stock), loaded, held_out, config, most_generated=most_generated)
            return preference.with_held_out(evaluation) if preference else evaluation

        def write_export(folder: Path, args: dict[str, Any]) -> None:
            export(Tuned.in_memory(model, loaded.changed), loaded.lora, stock, source, folder, config, args)

        rehearse_export(write_export)
        steps_done = run.start(step, groups, loaded.lora, also_keep=loaded.changed)
        run.evaluate_if_due(steps_done, score)
        for batch in batches.after(steps_done, padded=loaded.padded):
            trained, metrics = grpo_step(batch, policy, step) if policy else (batch, step(batch, objective))
            run.log_step(trained, preference.end_step(metrics) if preference else metrics)
            if run.save_then_evaluate(batch.step, score):
                return

        write_export(run.export_folder, run.prepare_export())
        write_card(run.export_folder, source, config)
        run.load_export()
        run.finish(score(most_generated=None))
        if is_demo:
            show_command("Next, see whether training helped", Path(__file__).parent, ["diff", config.save])


def run_plan(config: Config) -> None:
    stock, source = open_model(config, weights=False)
    dataset, held_out, config = open_splits(config, stock, source) if config.data_path else (None, None, config)
    plan_run(stock.model_config, stock.parts(freeze), config, source, (dataset, held_out))
