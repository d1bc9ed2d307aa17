"""Downloads inputs, once for all the ranks that share a cache folder."""

import re
from pathlib import Path

from tunebook.core.console import log, track
from tunebook.core.errors import InputError
from tunebook.core.files import cache_folder, digest, write_once
from tunebook.core.storage.remote import Remote, is_url

# In a run's folder, these are whole only once the named file is there: it goes up last.
SEALED_FOLDERS = {r"checkpoints/step-\d+/": "checkpoint.json", r"export/": "args.json"}


def whole_files(listing: dict[str, object]) -> dict[str, object]:
    """A run's listing without the checkpoints and the export whose upload did not finish."""

    def is_whole(name: str) -> bool:
        folders = ((re.match(pattern, name), seal) for pattern, seal in SEALED_FOLDERS.items())
        return all(not match or match[0] + seal in listing for match, seal in folders)

    return {name: stamp for name, stamp in listing.items() if is_whole(name) or "args.json" not in listing}


def fetch(url: str) -> Path:
    """A local copy of the file or folder at `url`, made anew when that changes. A local path is used in place."""
    if not is_url(url) or url.startswith("file://"):
        path = Path(url.removeprefix("file://")).expanduser().absolute()
        if not path.exists():
            raise InputError(f"{url}: no such file or folder")
        return path
    remote = Remote(url)
    files = whole_files(remote.listing())
    if not files:
        raise InputError(f"{url}: there is nothing there")
    folder, own_name = cache_folder() / "downloads" / digest(remote.url, files), remote.url.rpartition("/")[2]

    def download(partial: Path) -> None:
        log.info("downloading %d file(s) from %s", len(files), url)
        for name in track(files, "downloading", len(files)):
            remote.download(name, partial / own_name / name)

    write_once(folder, download)
    return folder / own_name
