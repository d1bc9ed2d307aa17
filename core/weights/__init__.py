"""Weights on disk: reading them a slice at a time, and exporting them a tensor at a time."""

from tunebook.core.weights.card import Card, add_run_scores, save_card
from tunebook.core.weights.destination import export_folder
from tunebook.core.weights.export import Tuned, export_model, export_tuned_weights, rehearse_export
from tunebook.core.weights.layout import native_layout
from tunebook.core.weights.load import build_empty
from tunebook.core.weights.overlays import load_overlays, stored_name
from tunebook.core.weights.side_files import copy_model_files
from tunebook.core.weights.tensor_files import TensorFiles

__all__ = [
    "Tuned", "export_model", "export_tuned_weights", "native_layout", "build_empty", "load_overlays", "stored_name",
    "copy_model_files", "TensorFiles", "Card", "save_card", "add_run_scores", "rehearse_export",
    "export_folder",
]  # fmt: skip
