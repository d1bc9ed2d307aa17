"""Training, top to bottom, and the `plan` verb. Every rank runs all of the former."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.cli import show_command
from tunebook.data import Batches, rows_used
from tunebook.training import Evaluation, TrainStep, build_optimizer, open_run
from tunebook.vlm import Preference, cache_vision, evaluate_pages, plan_run, prepare
from tunebook.weights import Tuned, rehearse_export

from .config import Config
from .data import format_of, open_model, open_splits, write_demo_data
from .export import export, write_card
from .freeze import freeze, groups_of
from .loss import loss_sum


def train(config: Config) -> None:
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(write_demo_data, "train.jsonl", "test.jsonl")
        stock, source = open_model(config, run.folder)
        if "lr" in config.left_to_data and (config.lora_rank or source.tuning):
            # The same step moves a wider layer's output further.
            config = replace(config, lr=min(1.5e-3, 0.8 / stock.model_config.get_text_config().hidden_size))
        dataset, held_out, config = open_splits(config, stock, source, run.pinned_rows)
        batches = Batches(dataset, config)
        identity, used = {"--objective": config.objective}, rows_used(dataset.records, config)
        run.describe(config, source, batches, evaluates=held_out is not None, identity=identity, rows_used=used)

        parts = stock.parts(freeze)
        loaded = prepare(stock.model_config, parts, config, source, training=True, data=(dataset, held_out))
        model, groups = loaded.model, groups_of(loaded.model)
        cache_vision(model, loaded.dtype, source, [dataset, held_out], config, changed=loaded.changed, batches=batches)
        optimizer = build_optimizer(model, config, loaded.dtype, groups=groups)
        step = TrainStep(model, optimizer, config, batches.total_steps, loaded.dtype, blocks=parts.units(model))
        preference = Preference(loaded, run, batches, held_out, config) if config.trains_on_pairs else None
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
            metrics = step(batch, objective)
            run.log_step(batch, preference.end_step(metrics) if preference else metrics)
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
