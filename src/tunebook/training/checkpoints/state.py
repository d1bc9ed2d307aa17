"""Resumable state: trainable weights, changed buffers, the optimizer's state and the step."""

import dataclasses
import shutil
import warnings
from collections.abc import Collection, Generator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from tunebook.core.errors import InputError, RunError, first_few, log
from tunebook.core.files import FORMAT_VERSION, partial_path, read_versioned, write_json
from tunebook.core.shards import whole
from tunebook.hardware import ranks
from tunebook.model.experts import laid_out_by_expert, to_file_layout
from tunebook.model.parallel import reshard
from tunebook.model.parameters import trainable_parameters
from tunebook.sources.remote import Remote
from tunebook.sources.run_files import CHECKPOINT_FILE, list_checkpoints
from tunebook.training.checkpoints.folders import Retention, commit_checkpoint, remove_checkpoint, set_aside
from tunebook.training.step import StepCounters, TrainStep
from tunebook.training.uploads.mirror import Mirror
from tunebook.weights.adapters import stored_name
from tunebook.weights.checksums import checksum, find_damage
from tunebook.weights.overlays import WEIGHTS_PREFIX, CheckpointReader, Overlay

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    step: int
    state: dict[str, torch.Tensor]
    manifest: dict[str, Any]


class Checkpoints:
    """The checkpoints of one run. Every rank must call each method.

    `owner` is true on one rank for each copy of the run folder. `description` goes into each manifest. `also_keep`
    names frozen weights that the base model cannot supply.
    """

    def __init__(
        self,
        run: Path,
        step: TrainStep,
        description: Mapping[str, Any],
        *,
        owner: bool,
        also_keep: Collection[str] = (),
        mirror: Mirror | None = None,
    ) -> None:
        self._run, self._step, self._description, self.owner = run, step, description, owner
        self._also_keep, self.mirror, self.device = also_keep, mirror, step.device
        stored = step.model.state_dict().keys()
        self._first_buffers = {name: value.clone() for name, value in step.model.named_buffers() if name in stored}

    def folder(self, step: int) -> Path:
        return self._run / "checkpoints" / f"step-{step}"

    def local_steps(self) -> list[int]:
        return [step for step, folder in list_checkpoints(self._run).items() if (folder / CHECKPOINT_FILE).is_file()]

    def snapshot(self, step: int, *, to_host: bool, by_clock: bool = False) -> Snapshot:
        """Unless it is copied `to_host`, it must be written before training goes on."""
        state = self._state()
        if to_host:
            state = {key: value.detach().to("cpu", copy=True) for key, value in state.items()}
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "by_clock": by_clock,
            "counters": dataclasses.asdict(self._step.counters),
            "trainable": sorted(map(stored_name, trainable_parameters(self._step.model))),
        }
        return Snapshot(step, state, manifest)

    def write(self, snapshot: Snapshot) -> None:
        """It touches no device if the snapshot is on the host."""
        folder = self.folder(snapshot.step)
        partial = partial_path(folder)

        def prepare() -> None:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

        def commit() -> None:
            files = {name: value for part in checksums for name, value in part.items()}
            write_json(partial / CHECKPOINT_FILE, {**snapshot.manifest, "files": files, **self._description})
            commit_checkpoint(partial, folder)

        try:
            ranks.together(prepare, self.owner)
            on_host = all(value.is_cpu for value in snapshot.state.values())
            writer = (
                dcp.FileSystemWriter(partial, per_thread_copy_ahead=0) if on_host else dcp.FileSystemWriter(partial)
            )
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(
                snapshot.state, storage_writer=writer, process_group=ranks.group(), no_dist=ranks.world_size() == 1
            )
            snapshot.state.clear()
            checksums = ranks.together(lambda: {path.name: checksum(path) for path in self._own_files(partial)})
            ranks.together(commit, self.owner)
        except (RunError, dcp.CheckpointException) as error:
            message = self._explain_failed_save(snapshot.step, error)
            shutil.rmtree(partial, ignore_errors=True)
            raise RunError(message) from None

    def _own_files(self, folder: Path) -> list[Path]:
        """torch names a rank's files after it. The owner takes any other, so no file escapes if that ever changes."""
        prefixes = tuple(f"__{rank}_" for rank in range(ranks.world_size()))
        return [
            path
            for path in folder.iterdir()
            if path.name.startswith(prefixes[ranks.rank()]) or (self.owner and not path.name.startswith(prefixes))
        ]

    def _state(self) -> dict[str, torch.Tensor]:
        model = self._step.model
        reshard(model)
        state = {}
        for name, weight in model.named_parameters():
            if weight.requires_grad or stored_name(name) in self._also_keep:
                state[WEIGHTS_PREFIX + stored_name(name)] = weight.detach()
            # A weight that no sample has reached has no optimizer state yet.
            for key, value in self._step.optimizer.state.get(weight, {}).items():
                state[f"{key}/{stored_name(name)}"] = value
        for name, first in self._first_buffers.items():
            if not torch.equal(buffer := model.get_buffer(name), first):
                state[WEIGHTS_PREFIX + stored_name(name)] = buffer

        by_expert = laid_out_by_expert(model)
        for number, key in enumerate(key for key in list(state) if key.partition("/")[2] in by_expert):
            if state[key].ndim:  # not the count of steps
                factor = whole(state.pop(key))
                if number % ranks.world_size() == ranks.rank():  # The ranks take turns to hold and write them.
                    state[key] = to_file_layout(factor).cpu()
        return state

    def _explain_failed_save(self, step: int, error: BaseException) -> str:
        cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
        # torch's writer hides the operating system's error behind one of its own.
        while not isinstance(cause, OSError) and cause.__context__:
            cause = cause.__context__
        earlier = [number for number in list_checkpoints(self._run) if number < step]
        return (
            f"could not save {self.folder(step)}: {cause} "
            f"({shutil.disk_usage(self._run).free / 2**30:.1f} GiB are free). "
            + (f"The same command resumes from step {max(earlier)}" if earlier else "There is no earlier checkpoint")
        )

    def steps_by_clock(self) -> set[int]:
        found = set()
        for step in self.local_steps():
            with suppress(InputError):  # It is damaged.
                found |= {step} if read_versioned(self.folder(step) / CHECKPOINT_FILE).get("by_clock") else set()
        return found

    def bytes_per_rank(self) -> int:
        weights = trainable_parameters(self._step.model).values()
        return sum(weight.numel() * weight.itemsize for weight in weights) * (1 + len(MOMENTS)) // ranks.world_size()

    def prune(self, retention: Retention) -> None:
        found = list_checkpoints(self._run) if self.owner else {}
        for step in sorted(found.keys() - retention.kept([*found])):
            remove_checkpoint(found[step])

    def fetch(self, step: int) -> str | None:
        """Makes a checkpoint ready to load, and returns what is wrong with it, if anything."""
        if self.mirror:
            is_here = self.mirror.is_shared and not find_damage(self.folder(step))
            if is_here:
                return None
            if step in self.mirror.steps():
                self.mirror.download(step)
            elif not self.mirror.is_shared:
                return "not every node's part was uploaded"
        return find_damage(self.folder(step))

    def resume(self) -> int:
        """Loads the newest intact checkpoint and returns its step, or 0 if the run has none."""
        local = {step for steps in ranks.gather([*list_checkpoints(self._run)] * self.owner) for step in steps}
        uploaded = self.mirror.steps() if self.mirror else []
        damaged, done = [], 0
        for step in sorted({*local, *uploaded}, reverse=True):
            if not (damage := self.fetch(step)):
                self._load(self.folder(done := step))
                break
            log.warning("%s is damaged (%s); trying the one before", self.folder(step), damage)
            damaged.append(self.folder(step))
        # Nodes with folders of their own lose what they had not uploaded, which is no reason to refuse.
        if damaged and not done and (uploaded or not self.mirror or self.mirror.is_shared):
            raise InputError(f"every checkpoint in {self._run / 'checkpoints'} is damaged. Use a new --save")
        for folder in filter(Path.exists, damaged if self.owner else ()):
            set_aside(folder)
        return done

    def _reader(self, folder: Path) -> CheckpointReader:
        reader = CheckpointReader(folder)
        if self.mirror:
            reader.fs = _HereOrInBucket(self._run, self.mirror.bucket)
        return reader

    def _load(self, folder: Path) -> None:
        manifest = read_versioned(folder / CHECKPOINT_FILE)
        weights = {stored_name(name): weight for name, weight in trainable_parameters(self._step.model).items()}
        if differing := sorted(weights.keys() ^ set(manifest["trainable"])):
            raise InputError(
                f"cannot resume {folder}: it trained other parameters ({first_few(differing)}). "
                "Repeat its freeze and tuning flags, or use a new --save"
            )
        self.load_weights(manifest["step"])

        reader = self._reader(folder)
        saved, wanted = reader.shapes(), dict[str, torch.Tensor]()
        for name, weight in weights.items():
            if f"step/{name}" in saved:
                state = {key: torch.zeros_like(weight) for key in MOMENTS}
                state["step"] = torch.zeros((), device=weight.device)
                self._step.optimizer.state[weight] = state
                wanted |= {f"{key}/{name}": value for key, value in state.items()}
        reader.fill(wanted)
        self._step.counters = StepCounters(**manifest["counters"])

    def load_weights(self, step: int) -> None:
        reshard(self._step.model)
        Overlay(self.folder(step), self._step.model, self._reader(self.folder(step))).load()


class _HereOrInBucket(FileSystem):
    """Of the files that other nodes have downloaded and checked, a rank reads only the parts that it needs."""

    def __init__(self, run: Path, bucket: Remote) -> None:
        self._run, self._bucket = run, bucket

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Generator[Any, None, None]:
        with path.open(mode) if path.exists() else self._bucket.open(path.relative_to(self._run).as_posix()) as stream:
            yield stream
