"""What `--load` names: a Hugging Face folder, and the tuned weights that go on top of it."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tunebook.cache import write_once
from tunebook.console import without_secrets
from tunebook.core.errors import InputError, first_few, log
from tunebook.core.files import digest, file_digest, read_json, read_versioned
from tunebook.core.model_files import ARGS_FILE, PEFT_FILES, TUNED_FILES, UNFINISHED, processor_files
from tunebook.settings.common import ModelSettings
from tunebook.sources.adapters import check_adapter, check_added_tokens, has_model_weights, refuse_adapter_beside_model
from tunebook.sources.downloads import local_or_downloaded, require_tunable, without_weights
from tunebook.sources.fingerprints import released_digest, weights_digest
from tunebook.sources.hubs import download_model, is_on_hub
from tunebook.sources.run_files import (
    BASE_KEY,
    BASES_FOLDER,
    CHECKPOINT_FILE,
    NAMES_KEY,
    REVISION_KEY,
    TINY_FOLDER,
    is_run,
    list_checkpoints,
    read_settings,
    recorded_base,
    run_around,
)

TINY = "tiny"
SCALE_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
COMPUTING_PACKAGES = ("tunebook", "torch", "transformers", "pillow", "pypdfium2")


@dataclass(frozen=True)
class Source:
    name: str  # a hub id or an absolute path that resolves to this source again
    folder: Path  # the base model
    overlays: tuple[Path, ...] = ()  # checkpoints and adapters, applied in order
    tuning: dict[str, Any] | None = None  # how the overlays' added layers are built, if they have any
    below: "Source | None" = None  # without the last overlay
    revision: str | None = None  # of `name` on its hub, if one was asked for
    others: tuple["Source", ...] = ()  # An export is then the mean of this and those.

    @property
    def base_name(self) -> str:
        """The model below any adapter, however many times that adapter was continued."""
        return str(self.tuning[BASE_KEY]) if self.tuning else self.name

    @property
    def base_revision(self) -> str | None:
        return self.without_adapters().revision

    def without_adapters(self) -> "Source":
        """What `base_name` names."""
        return self.below.without_adapters() if self.tuning and self.below else self

    @property
    def run_folder(self) -> Path | None:
        """Where the args.json of these weights is: in their export, or in a checkpoint's run."""
        return find_run_folder((self.folder, *self.overlays)[-1] if is_on_hub(self.name) else self.name)

    def trained_with(self, setting: str) -> Any:
        """The value of a setting in the run that wrote these weights, or None. Of a path, an export has the name."""
        if not (run := self.run_folder):
            return None
        [name, *_] = read_versioned(run / ARGS_FILE).get(NAMES_KEY, {}).get(setting) or [None]
        return read_settings(run).get(setting, name)

    def processor_folder(self, config: ModelSettings) -> Path:
        """--processor-path; else the one that an adapter or checkpoint was trained with; else the base model's."""
        if name := config.processor_path or self._trained_processor():
            return local_or_downloaded(name, weights=False)
        for overlay in self.overlays:
            check_added_tokens(overlay, self.folder)
        return self.folder

    def _trained_processor(self) -> str | None:
        if not self.below:
            return None
        if (folder := self.run_folder) and read_versioned(folder / ARGS_FILE).get("own_processor"):
            if processor_files(folder) and not is_run(folder):  # An export carries it, in place of its path.
                return str(folder)
            if not (folder := run_around(folder)):
                raise InputError(
                    f"{self.name} was trained with another processor than its base's. Give --processor-path"
                )
        name = folder and read_settings(folder).get("processor_path")
        return str(name) if name else self.below._trained_processor()

    def check_vocabulary(self, token_ids: Mapping[str, int], embedding_rows: int) -> None:
        """Refuses a tokenizer with ids that the model has no embedding for."""
        if beyond := sorted((number, token) for token, number in token_ids.items() if number >= embedding_rows):
            raise InputError(
                f"the tokenizer has ids up to {beyond[-1][0]}, but the embedding of {self.base_name} has only "
                f"{embedding_rows} rows, and none for {first_few([token for _, token in beyond], 3)}. Name the model's "
                "own tokenizer with --processor-path, or save the model again after `resize_token_embeddings`"
            )

    def fingerprint(self) -> str:
        return self._digest(weights_digest)

    def setup_digest(self, config: ModelSettings) -> str:
        """Of what decides a result besides the `fingerprint`: the adapters' scales, and the processor's files."""
        adapters = [read_json(path) for overlay in self.overlays if (path := overlay / PEFT_FILES[0]).is_file()]
        scales = [[adapter.get(key) for key in SCALE_KEYS] for adapter in adapters]
        files = processor_files(self.processor_folder(config))
        return digest(scales, [(path.name, file_digest(path)) for path in files])

    def cache_key(self, config: ModelSettings) -> str:
        """Covers this model wherever its outputs are kept, with the code and the settings that compute them."""
        filling = config.init_strategy and (config.init_strategy, config.seed)
        return digest(self.fingerprint(), self.setup_digest(config), filling, [*map(version, COMPUTING_PACKAGES)])

    def has_fingerprint(self, recorded: str) -> bool:
        return recorded == self.fingerprint() or recorded == self._digest(released_digest)

    def _digest(self, of_weights: Callable[[Path], str]) -> str:
        files = [self.folder] if self.folder.is_file() else []
        for folder in (self.folder, *self.overlays):
            files += sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])
        descriptions = [self.folder / "config.json", *(overlay / CHECKPOINT_FILE for overlay in self.overlays)]
        return digest([*map(of_weights, files)], [file_digest(path) for path in descriptions if path.is_file()])


def resolve_source(
    config: ModelSettings, write_tiny: Callable[[Path], None], run_folder: Path | None = None, *, weights: bool = True
) -> Source:
    """Finds or downloads `config.load`, without its weights if they are not needed.

    The tiny model is written into the run, so that the run's adapters keep their base.
    """
    if config.load is None:
        usual = " or ".join(config.USUAL_CHECKPOINTS)
        raise InputError(f"--load is needed: usually {usual}, or `tiny` for a small random model")
    if config.load != TINY:
        kept = run_folder and not config.allow_other_base and _base_of_resumed_run(run_folder, config.load)
        search = _Search(weights, config.allow_other_base, config.MODEL_TYPES, config.revision)
        return kept or _find_model(config.load, search)
    if config.revision:
        raise InputError(f"--revision is for a model on a hub, not for {TINY}")
    if run_folder is None:
        run_folder = Path(tempfile.mkdtemp(prefix="tunebook-"))
        atexit.register(shutil.rmtree, run_folder, ignore_errors=True)
    folder = (run_folder / TINY_FOLDER).absolute()
    write_once(folder, write_tiny)
    return Source(str(folder), folder)


def _base_of_resumed_run(run: Path, load: str) -> Source | None:
    """The run's own copy, if the same --load now names other weights or none."""
    args = read_versioned(run / ARGS_FILE) if is_run(run) and list_checkpoints(run) else {}
    if (
        "loaded" not in args
        or without_secrets(args["settings"]["load"]) != without_secrets(load)
        or is_on_hub(args["loaded"])
    ):
        return None
    with suppress(InputError):
        if find_source(load).has_fingerprint(args["identity"]["base model"]):
            return None
    return _kept_copy([run], args["loaded"], args["identity"]["base model"], _Search())


@dataclass(frozen=True)
class _Search:
    weights: bool = True
    any_base: bool = False
    model_types: tuple[str, ...] = ()
    revision: str | None = None  # of the first hub id on the way down to the base


def find_source(name: str, *, weights: bool = True, any_base: bool = False, revision: str | None = None) -> Source:
    """Resolves a model folder, an archive, an adapter, a checkpoint, a run folder or a hub id.

    Unless `any_base` is given, tuned weights must find the very base that they were trained on.
    """
    return _find_model(name, _Search(weights, any_base, revision=revision))


def _find_model(name: str, search: _Search) -> Source:
    source = _find(name, search)
    if not source.overlays:  # As the base of other weights, such a folder can only mean the model.
        refuse_adapter_beside_model(source.folder)
    if search.revision and not _has_revision(source):
        raise InputError(f"--revision is for a model on a hub, and neither {name} nor a base of it is on one")
    return source


def _has_revision(source: Source | None) -> bool:
    return source is not None and bool(source.revision or _has_revision(source.below))


def _find(name: str, search: _Search) -> Source:
    path = local_or_downloaded(name, weights=search.weights, model_types=search.model_types, revision=search.revision)
    if is_on_hub(name):
        return replace(_source_in(path, name, replace(search, revision=None)), revision=search.revision)
    return _source_in(path, str(path) if Path(name).expanduser().exists() else name, search)


def _source_in(path: Path, name: str, search: _Search) -> Source:
    if (path / ARGS_FILE).is_file() and UNFINISHED in read_versioned(path / ARGS_FILE):
        raise InputError(f"the export in {path} was cut short. Repeat the command that wrote it")
    if (path / CHECKPOINT_FILE).is_file():
        manifest = read_versioned(path / CHECKPOINT_FILE)
        return _on_top_of(manifest["base"], manifest.get("base_revision"), path, name, manifest["tuning"], search)
    if (path / PEFT_FILES[0]).is_file() and not has_model_weights(path):  # Some trainers add the base's config.json.
        tuning = read_versioned(path / PEFT_FILES[0])
        check_adapter(path, tuning, weights=search.weights)
        return _on_top_of(tuning.get(BASE_KEY), tuning.get(REVISION_KEY), path, name, tuning, search)
    if (path / TUNED_FILES[0]).is_file() and not (path / "config.json").is_file():
        tuning = read_versioned(path / TUNED_FILES[0])
        return _on_top_of(tuning.get(BASE_KEY), tuning.get(REVISION_KEY), path, name, tuning, search)
    if (path / ARGS_FILE).is_file() and not (path / "config.json").is_file():
        return _find(str(_latest_weights(path)), search)
    return Source(name, path)


def _on_top_of(
    base: str | None, revision: str | None, overlay: Path, name: str, tuning: dict[str, Any] | None, search: _Search
) -> Source:
    if base and Path(base).name == TINY_FOLDER:
        # The run may have moved, and its tiny base with it.
        nearby = (folder / TINY_FOLDER for folder in overlay.parents[:2])
        base = next((str(folder) for folder in nearby if folder.is_dir()), base)
    if not base:
        raise InputError(f"{overlay} does not name its base model. Give it as {BASE_KEY} in its .json file")
    if base == name or Path(base).resolve() == overlay.resolve():
        raise InputError(f"{overlay} names itself as its base model. Correct {BASE_KEY} in its .json file")
    below = _find_base(base, overlay, replace(search, revision=search.revision or revision))
    if tuning:
        tuning = tuning | {BASE_KEY: below.base_name} | ({REVISION_KEY: pin} if (pin := below.base_revision) else {})
    return Source(name, below.folder, (*below.overlays, overlay), tuning, below)


def _find_base(name: str, overlay: Path, search: _Search) -> Source:
    recorded, runs = recorded_base(overlay, name), overlay.parents[:2]
    try:
        if Path(name).is_absolute() and not Path(name).exists():
            raise InputError(f"{overlay} was tuned from {name}, which is not there. Its .json file records that path")
        base = _find(name, search)
        if not (recorded and search.weights) or base.has_fingerprint(recorded):
            return base
        if search.any_base:
            log.warning("%s was tuned from other weights than those now in %s", overlay, name)
            return base
        raise InputError(
            f"{overlay} was tuned from {name}, whose weights or config have changed since. "
            f"{'Name the earlier commit with --revision' if is_on_hub(name) else 'Put the earlier ones back'}, "
            "or accept these with --allow-other-base"
        )
    except InputError:
        if kept := recorded and _kept_copy(runs, name, recorded, search):
            return kept
        raise


def _kept_copy(runs: Sequence[Path], name: str, fingerprint: str, search: _Search) -> Source | None:
    for folder in (run / BASES_FOLDER / fingerprint for run in runs):
        if folder.is_dir() and (
            (kept := _find(str(folder), search)).has_fingerprint(fingerprint) or not search.weights
        ):
            log.info("%s has changed or gone; using the weights that it had, from %s", name, folder)
            return replace(kept, name=name)
    return None


def _latest_weights(run: Path) -> Path:
    """A run's export, unless training has gone on since; then its newest checkpoint."""
    checkpoints = list_checkpoints(run)
    export = run / "export"
    if (export / ARGS_FILE).is_file():
        exported_after = read_versioned(export / ARGS_FILE).get("steps_done", 0)
        if not checkpoints or exported_after >= max(checkpoints):
            return export
    if not checkpoints:
        raise InputError(f"the run {run} has neither an export nor a checkpoint yet")
    log.info("%s has not finished; using its checkpoint at step %d", run, max(checkpoints))
    return checkpoints[max(checkpoints)]


def find_run_folder(model: str | Path | None, adapters: Sequence[str | Path] = ()) -> Path | None:
    """The first of the adapters' folders, then the model's, that holds a run's settings. A checkpoint gives its run."""
    for path in filter(None, (without_weights(str(name)) for name in [*adapters, model] if name)):
        folder = path.parent.parent if (path / CHECKPOINT_FILE).is_file() else path
        if (folder / ARGS_FILE).is_file():
            return folder
    return None


def fetch_run_folder(config: ModelSettings) -> Path | None:
    """`find_run_folder` of --load, which may be on a hub. No weights are downloaded."""
    if not config.load or config.load in (TINY, *config.USUAL_CHECKPOINTS):
        return None
    if is_on_hub(config.load):
        return find_run_folder(download_model(config.load, config.revision, weights=False))
    return find_run_folder(without_weights(config.load, config.MODEL_TYPES))


def read_config(folder: Path, *model_types: str) -> dict[str, object]:
    """The folder's config.json, which must be of one of these model types."""
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is not a model folder: it has no config.json")
    config = read_json(folder / "config.json")
    require_tunable(config, folder, model_types)
    return dict(config)
