"""Training, top to bottom. Every rank runs all of it."""

from pathlib import Path
from typing import Any

from tunebook.data import Batches, rows_used
from tunebook.sources import resolve_source
from tunebook.training import Evaluation, TrainStep, build_optimizer, open_run
from tunebook.vlm import Policy, Preference, cache_vision
from tunebook.weights import Tuned, rehearse_export

from .config import Config
from .data import open_splits
from .evaluate import evaluate
from .export import export
from .freeze import GROUPS
from .grpo import grpo_step
from .inputs.scoring import judge_of
from .loss import loss_sum
from .model.experts import ExpertLoad
from .model.parts import load_model, units
from .model.tiny import tiny_writer
from .verbs import demo
from .verbs.card import write_card


def train(config: Config) -> None:
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(demo.write_data, "train.jsonl", "test.jsonl")
        source = resolve_source(config, tiny_writer(config), run.folder)
        dataset, held_out, config = open_splits(config, source, run.pinned_rows)
        batches = Batches(dataset, config)
        identity = config.identity | ({"--tiny-model": config.tiny_model} if config.load == "tiny" else {})
        used = rows_used(dataset.records, config)
        run.describe(config, source, batches, evaluates=held_out is not None, identity=identity, rows_used=used)

        loaded = load_model(config, source, training=True, data=(dataset, held_out))
        model = loaded.model
        cache_vision(model, loaded.dtype, source, [dataset, held_out], config, changed=loaded.changed, batches=batches)
        optimizer = build_optimizer(model, config, loaded.dtype, groups=GROUPS)
        step = TrainStep(model, optimizer, config, batches.total_steps, loaded.dtype, blocks=units(model))
        expert_load = ExpertLoad(model, config)
        preference = Preference(loaded, run, batches, held_out, config) if config.trains_on_pairs else None
        policy = (
            Policy(loaded, run, batches, judge_of(dataset.records, config, dataset.chat)) if config.reinforces else None
        )

        def score(most_generated: int | None = config.eval_generate) -> Evaluation | None:
            evaluation = evaluate(loaded, held_out, config, most_generated=most_generated) if held_out else None
            return preference.with_held_out(evaluation) if preference and evaluation else evaluation

        def write_export(folder: Path, args: dict[str, Any]) -> None:
            tuned = Tuned.in_memory(model, loaded.changed | expert_load.moved_biases())
            export(tuned, loaded.lora, source, folder, config, args)

        rehearse_export(write_export)
        steps_done = run.start(step, GROUPS, loaded.lora, also_keep=loaded.changed)
        run.evaluate_if_due(steps_done, score)
        for batch in batches.after(steps_done, padded=loaded.padded):
            if policy:
                batch, metrics = grpo_step(batch, policy, step)
            else:
                metrics = step(batch, lambda part: loss_sum(part, loaded, dataset, expert_load, preference, config))
                metrics = expert_load.end_step(metrics)
            run.log_step(batch, preference.end_step(metrics) if preference else metrics)
            if run.save_then_evaluate(batch.step, score):
                return

        write_export(run.export_folder, run.prepare_export())
        write_card(run.export_folder, source, config)
        run.load_export()
        run.finish(score(most_generated=None))
        if is_demo:
            demo.suggest_next(config)
