"""Training, top to bottom. Every rank runs all of it."""

import torch

from tunebook.core.data.batches import Batches, MicroBatch
from tunebook.core.language.loss import next_token_loss
from tunebook.core.language.samples import TextSample, with_stand_in
from tunebook.core.language.vision_cache import cache_vision
from tunebook.core.training.run import open_run
from tunebook.core.training.step import TrainStep, build_optimizer
from tunebook.core.weights.export import Tuned
from tunebook.core.weights.source import resolve_source

from . import demo
from .config import Config
from .data import Pages
from .evaluate import evaluate
from .export import export
from .freeze import GROUPS
from .model import load_model, units
from .pages import open_pages
from .source import load_processor
from .tiny import write_tiny


def train(config: Config) -> None:
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(demo.write_data, "train.jsonl", "test.jsonl")
        source = resolve_source(config, write_tiny, run.folder)
        processor = load_processor(config, source)
        dataset = Pages(open_pages(config.path("data_path"), config), processor, config, training=True)
        held_out = None
        if config.eval_data_path:
            held_out = Pages(open_pages(config.eval_data_path, config), processor, config, training=False)
        batches = Batches(dataset, config)
        run.describe(config, source, batches, evaluates=held_out is not None)

        loaded = load_model(config, source, processor, training=True)
        model = loaded.model
        cache_vision(model, loaded.dtype, source, [dataset, held_out], config)
        optimizer = build_optimizer(model, config, loaded.dtype)
        step = TrainStep(model, optimizer, config, batches.total_steps, loaded.dtype, blocks=units(model))

        def loss_sum(micro_batch: MicroBatch[TextSample]) -> torch.Tensor:
            return next_token_loss(model, with_stand_in(micro_batch, dataset.stand_in), loaded.dtype)

        steps_done = run.start(step, GROUPS, loaded.lora, also_keep=loaded.changed)
        if held_out and run.evaluation_due(steps_done):
            run.log_evaluation(steps_done, evaluate(loaded, held_out, config))
        for batch in batches.after(steps_done):
            run.log_step(batch, step(batch, loss_sum))
            if held_out and run.evaluation_due(batch.step):
                run.log_evaluation(batch.step, evaluate(loaded, held_out, config))
            if run.save_if_due(batch.step):
                return

        args = run.choose_weights()
        export(Tuned.in_memory(model, loaded.changed), loaded.lora, source, run.export_folder, config, args)
        run.finish(evaluate(loaded, held_out, config) if held_out else None)
        if is_demo:
            demo.suggest_next(config)
