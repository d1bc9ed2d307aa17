"""Training, top to bottom. Every rank runs all of it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunebook import InputError
from tunebook.data import Batches, MicroBatch
from tunebook.model import replicate
from tunebook.sources import resolve_source
from tunebook.training import Evaluation, TrainStep, build_optimizer, open_run
from tunebook.weights import rehearse_export

from .config import Config
from .data import ImageSample, Preprocessor, open_splits
from .evaluate import evaluate
from .export import export
from .freeze import freeze, groups_of
from .loss import Loss
from .model.backbone import Backbone
from .model.class_token import skip_unread_tokens
from .model.defaults import settle_length, settle_methods, settle_rates
from .model.head import fit_head, usual_head_rate
from .model.loading import Logits, load_model, require_it_runs, start_prompts
from .model.probe import cache_features, collate
from .model.tiny import write_tiny
from .scores.rejection import require_threshold_source, store_threshold
from .verbs import demo
from .verbs.card import write_card


def train(config: Config) -> None:
    if config.merge or config.export_format != "same":
        flag = "--merge" if config.merge else f"--export-format {config.export_format}"
        raise InputError(f"{flag} belongs to the export verb: train first, then `export --load RUN {flag}`")
    with open_run(config) as run:
        is_demo = not config.has_data
        if is_demo:
            config = run.with_demo_data(demo.write_data, "train", "test")
        source = resolve_source(config, write_tiny, run.folder)
        preprocess = Preprocessor(config, source)
        dataset, held_out = open_splits(config, preprocess, (source.tuning or {}).get("classes"), run.pinned_rows)
        config = replace(config, white_level=preprocess.white_level)
        require_threshold_source(config, has_validation=held_out is not None)
        choice = settle_methods(config, source, dataset.classes)
        config, evaluates_each_epoch = settle_length(config, dataset)

        loaded = load_model(config, source, dataset.classes, choice)
        model, backbone, groups = loaded.model, Backbone(loaded.model), groups_of(loaded.model)
        require_it_runs(loaded, preprocess.blank, config)
        if not source.tuning:
            start_prompts(loaded, preprocess.blank, config.seed)
        config, head_factor = settle_rates(config, choice, partial(usual_head_rate, loaded, dataset, config))
        batches = Batches(dataset, config)
        run.describe(
            config,
            source,
            batches,
            evaluates=held_out is not None,
            evaluates_each_epoch=evaluates_each_epoch,
            identity={"--method": choice} | fixed_view(config),
        )

        freeze(model, choice, config)
        skip_unread_tokens(backbone)
        optimizer = build_optimizer(
            model,
            config,
            loaded.dtype,
            groups=groups,
            rate_factor=lambda name: head_factor if name.startswith(backbone.head_prefixes) else 1,
        )
        logits = replicate(Logits(model))
        blocks = [*(backbone.blocks if backbone.architecture else []), *backbone.heads]
        step = TrainStep(logits, optimizer, config, batches.total_steps, loaded.dtype, blocks=blocks)
        cache_features(loaded, source, [dataset, held_out], config)
        loss = Loss(dataset, config, step.device)

        def loss_sum(micro_batch: MicroBatch[ImageSample]) -> torch.Tensor:
            inputs, labels = collate(loaded, dataset, micro_batch)
            return loss(micro_batch, logits(inputs), labels)

        def score() -> Evaluation | None:
            return evaluate(loaded, held_out, config) if held_out else None

        def write_export(folder: Path, args: dict[str, Any]) -> None:
            export(loaded, preprocess, folder, args)

        rehearse_export(write_export)
        steps_done = run.start(step, groups, loaded.tuning, also_keep=loaded.changed)
        run.evaluate_if_due(steps_done, score)
        if not steps_done:
            fit_head(loaded, dataset, batches, optimizer, config)
        for batch in batches.after(steps_done):
            run.log_step(batch, step(batch, loss_sum))
            if run.save_then_evaluate(batch.step, score):
                return

        write_export(run.export_folder, run.prepare_export())
        write_card(run.export_folder, source, config)
        store_threshold(run.export_folder, evaluation := score(), config)
        run.finish(evaluation)
        if is_demo:
            demo.suggest_next(config)


def fixed_view(config: Config) -> dict[str, Any]:
    """What a resumed run may not change. Early runs recorded a white level of 65535 as none."""
    flags = {
        "--image-size": config.image_size,
        "--whole-image": config.whole_image,
        "--multi-label": config.multi_label,
    }
    return {"--white-level": None if config.white_level == 65535 else config.white_level} | flags
