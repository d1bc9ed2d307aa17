"""One optimizer step, and the run around it: its folder, checkpoints, metrics, uploads and report."""

from tunebook.core.training.evaluation import Evaluation, evaluating
from tunebook.core.training.examples import Confusion, Example
from tunebook.core.training.folder import claim_folder
from tunebook.core.training.journal import Journal
from tunebook.core.training.measures import Measure, difference_interval
from tunebook.core.training.metrics import read_metrics
from tunebook.core.training.run import Run, open_run
from tunebook.core.training.step import TrainStep, build_optimizer
from tunebook.core.training.subjects import Subject, gather_subjects

__all__ = [
    "Evaluation", "evaluating", "claim_folder", "Confusion", "Example", "Run", "open_run", "TrainStep",
    "build_optimizer", "read_metrics", "Measure", "Subject", "gather_subjects", "Journal", "difference_interval",
]  # fmt: skip
