"""A run that starts from another run's weights keeps them, since that run may train on, prune or be deleted."""

import errno
import os
import shutil
from pathlib import Path

from tunebook.core.errors import log
from tunebook.core.files import new_folder
from tunebook.core.model_files import ARGS_FILE
from tunebook.sources.models import Source
from tunebook.sources.run_files import BASES_FOLDER, CHECKPOINT_FILE, TINY_FOLDER

MOST_COPIED_BYTES = 2 * 2**30


def keep_bases(source: Source | None, run: Path) -> None:
    """As hard links, which take no room while the originals last. Each goes under its fingerprint."""
    while source:
        folder = (source.folder, *source.overlays)[-1]
        is_a_runs = folder.name == TINY_FOLDER or any(
            (folder / name).is_file() for name in (ARGS_FILE, CHECKPOINT_FILE)
        )
        if is_a_runs and not folder.is_relative_to(run.absolute()):
            kept = run / BASES_FOLDER / source.fingerprint()
            if not kept.exists():
                _keep(folder, kept)
        source = source.below


def _keep(folder: Path, kept: Path) -> None:
    files = [path for path in [*folder.glob("*"), *folder.glob("[!.]*/*")] if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    try:
        with new_folder(kept) as partial:
            for path in files:
                (target := partial / path.relative_to(folder)).parent.mkdir(exist_ok=True)
                try:
                    os.link(path.resolve(), target)
                except OSError:
                    if size > MOST_COPIED_BYTES:
                        raise OSError(errno.EXDEV, "it cannot be linked, and is too large to copy") from None
                    shutil.copyfile(path, target)
    except OSError as error:
        log.warning("this run needs %s to stay as it is, since it cannot keep a copy: %s", folder, error.strerror)
