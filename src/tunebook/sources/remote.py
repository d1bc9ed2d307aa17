"""A folder behind an fsspec URL, with retries."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeVar

from tunebook.core.errors import InputError, RunError, log
from tunebook.core.files import free_partial_path, partial_path, require_inside

T = TypeVar("T")

SECONDS_BEFORE_RETRY = (1, 2, 4, 8, 16)


class StorageError(RunError):
    """The storage did not answer, even after retries."""


def is_url(name: str) -> bool:
    return "://" in name


def s3_options(scheme: str) -> dict[str, Any]:
    """s3fs's settings. ModelArts names OBS's endpoint in S3_ENDPOINT, for `s3://` URLs too."""
    # The retries are ours, so that they show in the log.
    config: dict[str, Any] = {"retries": {"total_max_attempts": 1}}
    endpoint = os.environ.get("S3_ENDPOINT")
    if not endpoint and scheme == "obs":
        raise InputError("an obs:// URL needs the OBS endpoint in S3_ENDPOINT")
    if not endpoint:
        return {"config_kwargs": config}
    # OBS rejects the checksums that boto sends by default, and addresses buckets by host name only.
    config |= {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
    if scheme == "obs" or "obs." in endpoint:
        config["s3"] = {"addressing_style": "virtual"}
    return {"endpoint_url": endpoint if is_url(endpoint) else f"https://{endpoint}", "config_kwargs": config}


class Remote:
    """Names are relative to the URL, with forward slashes. A local path works too."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url, self._names_folder = url.rstrip("/"), url.endswith("/")
        scheme, _, rest = self.url.partition("://")
        self._is_local, self._thread = not rest or scheme == "file", threading.local()
        options = {"auto_mkdir": True} if self._is_local else {}
        if rest and scheme in ("s3", "obs"):
            url, options = f"s3://{rest}", s3_options(scheme)
        self._lists_by_marker = "endpoint_url" in options
        try:
            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"{self.url}: {error}") from None
        self._root = self._root.rstrip("/")
        if hasattr(self._files, "retries"):
            self._files.retries = 1

    @contextmanager
    def without_retries(self) -> Iterator[None]:
        """For this thread's requests."""
        self._thread.waits = ()
        try:
            yield
        finally:
            del self._thread.waits

    def _retrying(self, action: Callable[[], T]) -> T:
        waits = iter(getattr(self._thread, "waits", SECONDS_BEFORE_RETRY))
        while True:
            try:
                return action()
            except (FileNotFoundError, PermissionError) as error:
                raise StorageError(f"{self.url}: {type(error).__name__}: {error}") from None
            except Exception as error:  # Each file system raises its own library's errors.
                wait = next(waits, None)
                if wait is None or "Credentials" in type(error).__name__:
                    raise StorageError(f"{self.url}: {error}") from None
                log.warning("%s: %s; trying again in %g s", self.url, error, wait)
                time.sleep(wait)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def listing(self) -> dict[str, object]:
        """Every file, with something that changes when its content does. A URL that names a file lists it as ""."""
        if "http" in self._files.protocol:
            return self._web_listing()
        found = self._by_marker() if self._lists_by_marker else {}
        found = found or self._retrying(lambda: self._files.find(self._root, detail=True))
        files: dict[str, object] = {}
        for path, info in found.items():
            name = path.removeprefix(self._root).lstrip("/")
            if ".." in PurePosixPath(name).parts:
                raise InputError(f"{self.url} holds {name}, a path that leaves the folder")
            if info["type"] != "directory" and not (path.endswith("/") or PurePosixPath(path).match(".*.partial")):
                files[name] = (info["size"], info.get("ETag") or info.get("mtime") or info.get("created"))
        return files

    def _by_marker(self) -> dict[str, dict[str, Any]]:
        """With the first version of S3's listing. OBS parallel file systems lack the second, which s3fs pages with."""
        bucket, _, key = self._root.partition("/")
        ask = partial(self._files.call_s3, "list_objects", Bucket=bucket, Prefix=f"{key}/".lstrip("/"))
        found: dict[str, dict[str, Any]] = {}
        markers = [""]
        while True:
            page = self._retrying(partial(ask, Marker=markers[-1]))
            entries = page.get("Contents", [])
            found |= {f"{bucket}/{each['Key']}": each | {"type": "file", "size": each["Size"]} for each in entries}
            if not page.get("IsTruncated"):
                return found
            marker = page.get("NextMarker") or (entries[-1]["Key"] if entries else "")
            if marker in markers:
                raise StorageError(f"{self.url}: the server does not list it beyond its first {len(found):,} files")
            markers.append(marker)

    def _web_listing(self) -> dict[str, object]:
        """Only a URL that ends in a slash is a folder. fsspec would read any file, to look for links."""
        paths = self._retrying(lambda: self._files.find(f"{self._root}/")) if self._names_folder else [self._root]
        infos = {path: self._retrying(partial(self._files.info, path)) for path in paths}
        # Without a validator there is no telling whether the file has changed.
        return {
            path.removeprefix(self._root).lstrip("/"): (
                info["size"],
                info.get("ETag") or info.get("Last-Modified") or time.time() // 60,
            )
            for path, info in infos.items()
        }

    def exists(self, name: str) -> bool:
        """s3fs's own `isfile` takes an outage for a no."""

        def look() -> bool:
            try:
                return bool(self._files.info(self._path(name))["type"] == "file")
            except (FileNotFoundError, NotADirectoryError):
                return False

        return self._retrying(look)

    def open(self, name: str) -> IO[bytes]:
        """For reading parts of a file."""
        return self._retrying(lambda: self._files.open(self._path(name), "rb", block_size=2**16))

    def read(self, name: str) -> bytes:
        return bytes(self._retrying(lambda: self._files.cat_file(self._path(name))))

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._retrying(lambda: self._files.get_file(self._path(name), str(free_partial_path(path))))
        partial_path(path).replace(path)

    def upload(self, path: Path, name: str) -> None:
        self._put(name, partial(self._files.put_file, str(path)))

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda place: self._files.pipe_file(place, content))

    def _put(self, name: str, send: Callable[[str], object]) -> None:
        """An object appears whole, but a kill can tear a local file."""
        place = self._place_to_change(name)
        self._retrying(lambda: send(str(free_partial_path(Path(place))) if self._is_local else place))
        if self._is_local:
            self._retrying(lambda: partial_path(Path(place)).replace(place))

    def delete(self, name: str) -> None:
        # One at a time: OBS rejects the bulk request that s3fs sends.
        self._retrying(partial(self._files.rm_file, self._place_to_change(name)))

    def _place_to_change(self, name: str) -> str:
        if self._is_local:
            require_inside(Path(self._root), Path(self._path(name)).parent)
        return self._path(name)
