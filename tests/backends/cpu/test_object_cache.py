"""The bound on the kernel cache."""

import contextlib
import os
import time

import pytest
from helpers import run_python

from gemmule.backends.cpu import object_cache

DAY = 86400
CODE = bytes(1000 - object_cache.DIGEST_BYTES)


def key(number):
    return object_cache.key_for(str(number))


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)
    return path


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Ten kernels of 1,000 bytes from earlier processes, the first the oldest, and room for five."""
    monkeypatch.setenv("GEMMULE_CACHE", str(tmp_path / "earlier"))
    for number in range(10):
        object_cache.write(key(number), CODE)
        age(tmp_path / "earlier" / key(number), 20 - number)
    monkeypatch.setenv("GEMMULE_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setattr(object_cache, "MAX_BYTES", 5000)
    return (tmp_path / "earlier").rename(tmp_path / "kernels")


def test_the_least_recently_used_kernels_go(folder):
    assert object_cache.read(key(1)) == CODE
    object_cache.write(key(10), CODE)
    assert names(folder) == set(map(key, [1, 7, 8, 9, 10]))


def test_a_warm_start_neither_lists_nor_changes_the_folder(folder, monkeypatch):
    before = age(folder / key(3), 0.01).stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        patch.delattr(os, "listdir")
        assert object_cache.read(key(3)) == CODE
    assert (folder / key(3)).stat().st_mtime_ns == before and len(names(folder)) == 10


def test_a_killed_writers_file_goes_and_a_live_writers_stays(folder):
    killed = "import os; from gemmule.backends.cpu import object_cache as c; os.fdopen = lambda *_: os._exit(0); "
    run_python(killed + f"c.write({key(20)!r}, b'')")
    stale = age(*folder.glob("*.partial"), 2)
    run_python(killed + f"c.write({key(21)!r}, b'')")
    (fresh,) = set(folder.glob("*.partial")) - {stale}
    object_cache.write(key(10), CODE)
    assert list(folder.glob("*.partial")) == [fresh]


def test_files_of_others_stay(folder):
    foreign = ["notes.txt", "film.partial", "tmpabcd1234.partial", key(30), key(31) + ".bak"]
    for name in foreign:
        (folder / name).write_bytes(bytes(9000))
        age(folder / name, 99)
    (folder / key(32)).mkdir()
    (folder / key(33)).symlink_to(folder / "notes.txt")
    (folder / key(34)).write_text("Named like a kernel.")
    age(folder / key(34), 99)
    object_cache.write(key(10), CODE)
    assert names(folder) == {*foreign, *map(key, [32, 33, 34, 6, 7, 8, 9, 10])}


def test_another_process_may_prune_at_the_same_time(folder, monkeypatch):
    listed = list(os.scandir(folder))
    next(entry for entry in listed if entry.name == key(0)).stat()  # one goes after it was measured, two before
    for number in range(3):
        (folder / key(number)).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda _: contextlib.nullcontext(listed))
        object_cache.write(key(10), CODE)
    assert names(folder) == set(map(key, range(5, 11)))
