"""Weights on disk: reading them a slice at a time, and exporting them a tensor at a time."""

from tunebook.core.model_files import copy_model_files
from tunebook.core.tensor_files import TensorFiles
from tunebook.weights.adapters import stored_name
from tunebook.weights.card import Card, add_run_scores, save_card
from tunebook.weights.destination import export_folder
from tunebook.weights.export import Tuned, export_model, export_tuned_weights, rehearse_export
from tunebook.weights.layout import native_layout
from tunebook.weights.load import build_empty
from tunebook.weights.overlays import load_overlays

__all__ = [
    "Tuned", "export_model", "export_tuned_weights", "native_layout", "build_empty", "load_overlays", "stored_name",
    "copy_model_files", "TensorFiles", "Card", "save_card", "add_run_scores", "rehearse_export",
    "export_folder",
]  # fmt: skip
