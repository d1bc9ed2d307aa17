"""Downloads from URLs and from the hub, once for all the ranks that share a cache folder."""

import os
from pathlib import Path

from tunebook.core.console import log, track
from tunebook.core.errors import InputError
from tunebook.core.files import cached_folder, digest
from tunebook.core.sources.remote import Remote, is_url
from tunebook.core.sources.run_files import without_unfinished

HUB_SIDE_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "LICENSE*"]


def fetch(url: str) -> Path:
    """A local copy of the file or folder at `url`, made anew when that changes. A local path is used in place."""
    if not is_url(url) or url.startswith("file://"):
        path = Path(url.removeprefix("file://")).expanduser().absolute()
        if not path.exists():
            raise InputError(f"{url}: no such file or folder")
        return path
    remote = Remote(url)
    files = without_unfinished(remote.listing())
    if not files:
        raise InputError(f"{url}: there is nothing there")
    own_name = remote.url.rpartition("/")[2]

    def download(partial: Path) -> None:
        log.info("downloading %d file(s) from %s", len(files), url)
        for name in track(files, "downloading", len(files)):
            remote.download(name, partial / own_name / name)

    return cached_folder("downloads", digest(remote.url, files), download) / own_name


def local_or_downloaded(name: str, *, weights: bool = True) -> Path:
    """The path if it exists, else a copy of what is at that URL, or of the hub's files of that id."""
    if is_url(name):
        return fetch(name)
    path = Path(name).expanduser()
    if path.exists():
        return Path(os.path.normpath(path.absolute()))
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise InputError(f"{name}: no such file or folder")

    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=HUB_SIDE_FILES + ["*.safetensors"] * weights))
        if weights and not any(folder.glob("*.safetensors")):
            snapshot_download(name, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # The hub's client raises the errors of several libraries.
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name} is not a folder here, and the hub did not serve it: {reason}") from None
    return folder
