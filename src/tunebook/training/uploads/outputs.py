"""Uploads what a verb has written, apart from checkpoints. The files that make a model load go up last."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tunebook.core.errors import InputError, first_few, log
from tunebook.core.files import FORMAT_VERSION, is_inside, read_versioned, write_json
from tunebook.core.model_files import ARGS_FILE, is_model_file, loading_order
from tunebook.hardware import ranks
from tunebook.results import EVALUATION_FILES, SCORES_FILE, own_results
from tunebook.sources.run_files import BASES_FOLDER, RUNNING_FILES, is_run
from tunebook.training.uploads.bucket import RECEIPT_FILE, Bucket

SHARED_FROM_BYTES = 2**24


def require_place(bucket: Bucket, folder: Path, names: Collection[str]) -> None:
    """Before the work of a verb other than `train`, which is to write `names`."""
    if bucket.holds_run():
        identity = read_versioned(folder / ARGS_FILE).get("identity") if is_run(folder) else None
        if identity != bucket.read_json(ARGS_FILE)["identity"]:
            raise InputError(f"--train-url {bucket.url} holds a run, whose results must stay. Name another place")
    bucket.require_free(names, bucket.listing())


def upload_outputs(bucket: Bucket, folder: Path) -> None:
    """uploaded.json comes last, and lists the files. Every rank must call this."""
    states = ranks.together(lambda: _clear_the_way(bucket, folder), ranks.is_main())[0]
    large = [name for name in states if states[name][0] >= SHARED_FROM_BYTES and not loading_order(name)]

    def send_share() -> list[str]:
        """A rank on a node with a folder of its own leaves its share to rank 0."""
        share = [name for name in large[ranks.rank() :: ranks.world_size()] if _state(folder / name) == states[name]]
        for name in share:
            bucket.upload(folder / name, name)
        return share

    sent = {name for share in ranks.together(send_share) for name in share}

    def send_rest() -> None:
        for name in sorted(states.keys() - sent, key=lambda name: (name == SCORES_FILE, loading_order(name), name)):
            bucket.upload(folder / name, name)
        sizes = {name: size for name, (size, _) in states.items()}
        write_json(folder / RECEIPT_FILE, {"format_version": FORMAT_VERSION, "files": sizes})
        bucket.upload(folder / RECEIPT_FILE, RECEIPT_FILE)
        log.info("uploaded %d file(s) to %s", len(states), bucket.url)

    ranks.together(send_rest, ranks.is_main())


def _state(path: Path) -> tuple[int, int]:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else (0, 0)


def _results(folder: Path, names: Collection[str]) -> set[str]:
    """What the upload would be useless without."""
    found = {*RUNNING_FILES, *own_results(folder)}
    for name in (name for name in names if name.rpartition("/")[2] == ARGS_FILE):
        with suppress(InputError):
            found |= {name.removesuffix(ARGS_FILE) + file for file in read_versioned(folder / name).get("files", ())}
    return found | {name for name in names if is_model_file(name.rpartition("/")[2])}


def _clear_the_way(bucket: Bucket, folder: Path) -> dict[str, tuple[int, int]]:
    """Removes our earlier exports that are about to be replaced, with their scores. Returns the files to send."""
    paths = [
        path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file() and is_inside(folder, path)
    ]
    names = [
        path.as_posix()
        for path in paths
        if path.parts[0] not in ("checkpoints", BASES_FOLDER, RECEIPT_FILE)
        and not any(part.startswith(".") for part in path.parts)
    ]
    if (folder / RECEIPT_FILE).exists() and read_versioned(folder / RECEIPT_FILE).keys() != {"format_version", "files"}:
        raise InputError(f"{folder} holds an {RECEIPT_FILE} that tunebook did not write. Move it")
    listing = bucket.listing()
    if taken := sorted({*names} & listing.keys() - bucket.own_files() - _results(folder, names)):
        log.warning("%s already holds %s, which stay as they are", bucket.url, first_few(taken))
        names = [name for name in names if name not in taken]
    own = bucket.reserve(names, listing)

    models = {PurePosixPath(name).parent for name in names if name.endswith(".safetensors")}
    stale = [
        name
        for name in sorted(own, key=loading_order, reverse=True)
        if PurePosixPath(name).parent in models
        and (is_model_file(PurePosixPath(name).name) or (name.endswith(f"/{ARGS_FILE}") and name not in RUNNING_FILES))
    ]
    if is_run(folder) and PurePosixPath("export") in models:
        results = [*EVALUATION_FILES, "report.html"]
        stale[:0] = results + read_versioned(folder / ARGS_FILE).get("result_files", [])
    gone = [name for name in [RECEIPT_FILE, *stale] if name in own and name in listing]
    for name in gone:
        bucket.delete(name)
    bucket.forget(set(gone) - {*names, RECEIPT_FILE})
    return {name: _state(folder / name) for name in names}
