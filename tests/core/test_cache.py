"""The whole cache has one size limit."""

import os
import shutil
import subprocess
import sys

import pytest

from tunebook import InputError, cached_folder
from tunebook.cache import GIB, Lease, cached_for_file, make_room, note_written

HOLDING = """
from tunebook.cache import cached_folder
print(cached_folder("downloads", "held", lambda folder: (folder / "a").write_bytes(bytes(1000))), flush=True)
input()
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """With room for three entries."""
    monkeypatch.setenv("TUNEBOOK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TUNEBOOK_CACHE_GIB", str(3500 / GIB))
    return tmp_path / "cache"


def fill(folder, size=1000):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "a").write_bytes(bytes(size))


def use(folder):
    """As a job does that then ends."""
    lease = Lease()
    if not lease.hold(folder).exists():
        fill(folder)
        note_written(folder)


def names(cache):
    return sorted(path.name for path in cache.glob("[!.]*/[!.]*"))


def test_what_was_used_longest_ago_goes_first(cache):
    for entry in ("downloads/a", "tables/b", "mine/c", "downloads/a", "features/d"):
        use(cache / entry)
    assert names(cache) == ["a", "c", "d"]
    cached_folder("windows", "e", lambda folder: fill(folder, 2000))
    assert names(cache) == ["d", "e"]


def test_a_running_job_keeps_what_it_needs_until_it_is_killed(cache):
    with subprocess.Popen([sys.executable, "-c", HOLDING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        cached_folder("tables", "large", lambda folder: fill(folder, 5000))
        assert names(cache) == ["held", "large"]
        job.kill()
    make_room(0)
    assert names(cache) == ["large"]


def test_only_the_caches_own_files_are_removed(cache):
    for entry in ("downloads/thesis", "runs/0123456789abcdef", "downloads/0123456789abcdef"):
        fill(cache / entry, 5000)
    (cache / "downloads/0123456789abcdef/link").symlink_to(cache / "runs")
    use(cache / "tables/a")
    assert sorted(str(path.relative_to(cache)) for path in cache.glob("*/*/a")) == [
        "downloads/thesis/a",
        "runs/0123456789abcdef/a",
        "tables/a/a",
    ]


def test_what_a_job_added_or_left_unfinished_counts(cache):
    lease = Lease()
    fill(lease.hold(cache / "downloads/a"))
    note_written(cache / "downloads/a")
    fill(cache / "downloads/a/unpacked", 2000)
    fill(lease.hold(cache / "downloads/b").with_name(".b.partial"), 3000)
    del lease
    use(cache / "tables/c")
    assert not os.listdir(cache / "downloads")  # noqa: PTH208


def test_a_changed_file_replaces_its_entry(cache, tmp_path):
    for text in ("one", "three"):
        (tmp_path / "a").write_text(text)
        folder = cached_for_file("unpacked", tmp_path / "a", fill)
    assert names(cache) == [folder.name]


def test_the_default_leaves_half_of_the_free_space(cache, monkeypatch):
    monkeypatch.delenv("TUNEBOOK_CACHE_GIB")
    assert make_room(0) == pytest.approx(min(500 * GIB, shutil.disk_usage(cache).free / 2), rel=0.2)
    monkeypatch.setenv("TUNEBOOK_CACHE_GIB", "5 GB")
    with pytest.raises(InputError, match="TUNEBOOK_CACHE_GIB must be a number"):
        make_room(0)
