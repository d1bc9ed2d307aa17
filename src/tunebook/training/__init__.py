"""One optimizer step, and the run around it: its folder, checkpoints, metrics, uploads and report."""

from tunebook.evaluation.boxes import mean_iou, require_scorable_boxes
from tunebook.evaluation.edits import edit_share, require_scorable_text
from tunebook.evaluation.examples import Confusion, Example
from tunebook.evaluation.intervals import difference_interval
from tunebook.evaluation.measures import Measure
from tunebook.evaluation.result import Evaluation
from tunebook.evaluation.subjects import Subject
from tunebook.journal import Journal
from tunebook.training.evaluation_pass import evaluating, gather_subjects
from tunebook.training.folder import claim_folder
from tunebook.training.metrics import read_metrics
from tunebook.training.run import Run, open_run
from tunebook.training.step import TrainStep, build_optimizer

__all__ = [
    "Evaluation", "evaluating", "claim_folder", "Confusion", "Example", "Run", "open_run", "TrainStep",
    "build_optimizer", "read_metrics", "Measure", "Subject", "gather_subjects", "Journal", "difference_interval",
    "edit_share", "mean_iou", "require_scorable_text", "require_scorable_boxes",
]  # fmt: skip
