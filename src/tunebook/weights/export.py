"""A job's exports: the model as it is in memory, its base with the tuned weights in it, or those weights alone."""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from tunebook.console import without_secrets
from tunebook.core.checkpoint import DEFAULT_SHARD_BYTES, Contents, model_contents, write_folder
from tunebook.core.errors import InputError, RunError
from tunebook.core.files import FORMAT_VERSION, write_json
from tunebook.core.layout import Layout, Piece, piece_fetcher
from tunebook.core.model_files import PEFT_FILES, TUNED_FILES
from tunebook.core.seeds import derive_seed
from tunebook.core.shards import whole
from tunebook.core.tensor_files import Fetch, TensorFiles, TensorInfo, write_model_files, write_tensor_files
from tunebook.hardware import ranks
from tunebook.hardware.stalls import expecting_progress
from tunebook.model.experts import file_shapes, laid_out_by_expert, to_file_layout
from tunebook.model.lora import adapted_weights, lora_factors, lora_update
from tunebook.signals import stop_signal, stopped_by
from tunebook.sources.models import Source
from tunebook.sources.run_files import BASE_KEY
from tunebook.weights.adapters import stored_name
from tunebook.weights.average import Average, widened_settings, widened_shape
from tunebook.weights.destination import export_folder
from tunebook.weights.layout import base_tensors, is_stored, match_layout
from tunebook.weights.load import read_pieces
from tunebook.weights.overlays import holders_of, peft_keys, stored_tensors
from tunebook.weights.rounding import round_stochastically

REHEARSAL = "rehearsal"


def rehearse_export(export: Callable[[Path, dict[str, Any]], None]) -> None:
    """Runs `export(folder, args)` without its tensors, to find a fault before training. Every rank must call this."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            export(Path(folder), {REHEARSAL: True})
        except RunError as error:
            error.args = (f"the export would fail after training: {error}",)
            raise


def save_model(
    model: PreTrainedModel,
    folder: Path,
    *,
    processor: Any = None,
    source: Path | None = None,
    extra_files: Sequence[str] = (),
    args: Mapping[str, Any] | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> None:
    """The core's `save_model` for a job: it can be rehearsed and stopped, and removes scores that it outdates."""
    _write(model_contents(model, base_tensors(model), processor, source, extra_files, max_shard_bytes), folder, args)


def _write(contents: Contents, folder: Path, args: Mapping[str, Any] | None) -> None:
    if args and REHEARSAL in args:
        ranks.together(lambda: contents.write_side_files(folder), ranks.is_main())
        return

    def gather_unless_stopped(name: str | None) -> Sequence[str | None]:
        """On the CPU, where no device's time-out applies."""
        names, signals = zip(*ranks.gather((name, stop_signal())), strict=True)
        if any(signals):
            raise stopped_by(max(signals))
        return names

    with expecting_progress(False):
        write_folder(contents, export_folder(folder, args), gather_unless_stopped)


class Tuned:
    """The tensors that differ from a base model's, and a way to read each one whole.

    A factor is that of so many `adapters` side by side, whose mean is meant.
    """

    def __init__(self, model: nn.Module, names: Collection[str], read: Fetch, adapters: int = 1) -> None:
        self.model, self.read, self.adapters = model, read, adapters
        self.names = [name for name in stored_tensors(model) if name in names]

    @classmethod
    def in_memory(cls, model: nn.Module, changed: Collection[str] = ()) -> "Tuned":
        """The trainable weights of a live model, and the frozen ones named in `changed`."""
        tensors, by_expert = stored_tensors(model), laid_out_by_expert(model)
        trainable = {name for name, tensor in tensors.items() if tensor.requires_grad}

        def read(name: str) -> torch.Tensor:
            return to_file_layout(whole(tensors[name])) if name in by_expert else whole(tensors[name])

        return cls(model, trainable | set(changed), read)

    @classmethod
    def on_disk(cls, empty_model: nn.Module, source: Source) -> "Tuned":
        """What the source's checkpoints and adapters hold."""
        if source.others:
            return cls(empty_model, (mean := Average(empty_model, source)).names, mean.read, 1 + len(source.others))
        holders = holders_of(empty_model, source)
        return cls(empty_model, holders, lambda name: holders[name].read(name))


def export_model(
    tuned: Tuned,
    base: Path,
    folder: Path,
    *,
    args: Mapping[str, Any],
    write_side_files: Callable[[Path], None],
    layout: Layout | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> None:
    """Writes the `base` folder again with the tuned tensors in it, and any LoRA adapters folded in.

    Names, shapes and dtypes are the base's unless `layout` gives other names. Tuned values are rounded stochastically,
    by the run's seed. Everything else is copied bit for bit, tensors that the model's class ignores included. Every
    rank must call this.
    """
    model, files = tuned.model, TensorFiles.of_model(base)
    base_layout = match_layout(model, files.tensors)
    layout = layout or base_layout
    shapes = {name: tensor.shape for name, tensor in base_tensors(model).items()}
    adapters, changed = adapted_weights(model), set(tuned.names)
    if lacking := [name for name in layout if name not in changed and not is_stored(base_layout[name], files.tensors)]:
        raise InputError(f"neither {base} nor the tuned weights hold {lacking[0]}")
    usual_dtype = max(files.tensors.values(), key=lambda info: info.nbytes).dtype
    dtypes = {name: getattr(files.tensors.get(base_layout[name][0].name), "dtype", usual_dtype) for name in layout}

    def tuned_parts(name: str) -> list[str]:
        return [name] * (name in changed) + (lora_factors(adapters[name]) if name in adapters else [])

    def get(name: str, read: Fetch) -> torch.Tensor:
        parts = {part: read(part).cpu() for part in tuned_parts(name)}
        value = parts.get(name)
        if value is None:
            value = torch.empty(shapes[name], dtype=dtypes[name])
            read_pieces(files, base_layout[name], range(value.numel()), value)
        if name in adapters:
            value = lora_update(model, adapters[name], parts).div_(tuned.adapters).add_(value)
        return round_stochastically(value, dtypes[name], derive_seed(args.get("settings", {}).get("seed"), name))

    infos = {piece.name: TensorInfo(piece.shape, dtypes[name]) for name in layout for piece in layout[name]}
    used = {piece.name for pieces in base_layout.values() for piece in pieces}
    ignored = {name: info for name, info in files.tensors.items() if name not in used}
    # A base may store a tied weight under each of its names.
    everything = stored_tensors(model)
    first_name = {tensor: name for name, tensor in base_tensors(model).items()}
    twins = {name: first_name[everything[name]] for name in ignored if name in everything}
    layout = layout | {name: [Piece(name, ignored[name].shape)] for name in twins}

    def write_weights(partial: Path, read: Fetch) -> None:
        fetch_piece = piece_fetcher(layout, lambda name: get(twins.get(name, name), read))

        def fetch(name: str) -> torch.Tensor:
            if stop_signal():  # Frozen tensors can go on for an hour. `read` raises before it looks at the name.
                read(name)
            return files.read(name) if name in ignored and name not in twins else fetch_piece(name)

        write_model_files(partial, infos | ignored, fetch, max_shard_bytes)

    _write(Contents(write_side_files, write_weights, tuned.read), folder, args)


def export_tuned_weights(
    tuned: Tuned,
    tuning: Mapping[str, Any],
    folder: Path,
    *,
    args: Mapping[str, Any],
    processor: Any = None,
    write_side_files: Callable[[Path], None] = lambda folder: None,
) -> None:
    """Writes the tuned tensors alone, in fp32: as a peft adapter if `tuning` is peft's. Every rank must call this."""
    is_peft = "peft_type" in tuning
    tuning = {key: without_secrets(value) if key == BASE_KEY and value else value for key, value in tuning.items()}
    description_file, weights_file = PEFT_FILES if is_peft else TUNED_FILES
    tuning = widened_settings(tuning, tuned.adapters) if tuned.adapters > 1 else tuning
    shapes = {name: widened_shape(name, shape, tuned.adapters) for name, shape in file_shapes(tuned.model).items()}
    keys = peft_keys(tuned.model) if is_peft else {}
    names = {keys.get(name, stored_name(name)): name for name in shapes if stored_name(name) in tuned.names}
    infos = {key: TensorInfo(shapes[name], torch.float32) for key, name in names.items()}

    def describe(partial: Path) -> None:
        write_side_files(partial)
        write_json(partial / description_file, tuning if is_peft else {**tuning, "format_version": FORMAT_VERSION})
        if processor is not None:
            processor.save_pretrained(partial)

    def write_weights(partial: Path, read: Fetch) -> None:
        write_tensor_files(partial, {weights_file: infos}, infos, lambda key: read(stored_name(names[key])))

    _write(Contents(describe, write_weights, tuned.read), folder, args)
