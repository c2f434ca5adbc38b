"""Kills, full disks, and several changes at once."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import FIXTURE, run_cli
from helpers.registry import digest_of
from helpers.server import eventually
from helpers.stores import cli, listed

import gemmule
from gemmule.sources import catalogue
from gemmule.sources.store import remove
from gemmule.store import creating, pulling
from gemmule.store.modelfile import parse

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork, SIGKILL and resource limits")

# Each child is killed at a later rename, link or removal than the one before, until one gets to its end.
KILLED_AT_EVERY_STEP = """
import hashlib, itertools, os, signal, sys
from pathlib import Path
import gemmule
from gemmule.sources import catalogue
from gemmule.store import creating, modelfile

def create(text):
    creating.create_from_disk("kept", modelfile.parse(text), Path(), None, lambda _: None)

old, new = (f"FROM {source}\\nSYSTEM {word}" for source, word in zip(sys.argv[1:], ("old", "new")))
for last in itertools.count():
    create(old)
    if os.fork() == 0:
        steps = itertools.count()
        def hook(event, _):
            if event in ("os.rename", "os.link", "os.remove") and next(steps) == last:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        create(new)
        os._exit(0)
    status = os.wait()[1]
    model = catalogue.find("kept").model()
    assert all(each.blob[7:] == hashlib.sha256(model.blob(each).read_bytes()).hexdigest() for each in model.layers)
    print(model.text("system"), gemmule.inspect("kept").format)
    if not os.WIFSIGNALED(status):
        sys.exit(os.WEXITSTATUS(status))
"""


def quiet(_):
    pass


def partial_of(store, content):
    return store / "partial" / digest_of(content).replace(":", "-")


def test_a_killed_pull_goes_on_where_it_was(registry, weights, store):
    killed = threading.Event()
    registry.halfway = lambda: killed.wait(120)
    partial = partial_of(store, weights)
    with subprocess.Popen([sys.executable, "-m", "gemmule", "pull", "tiny:1b"], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: partial.exists() and partial.stat().st_size == len(weights) // 2)
        finally:
            process.send_signal(signal.SIGKILL)
            killed.set()
    assert not listed()
    registry.halfway = None
    cli("pull", "tiny:1b")
    assert registry.starts_of(weights) == [0, len(weights) // 2]
    assert gemmule.load("tiny:1b") and not list(store.glob("changes/*"))


def test_a_killed_create_leaves_the_old_model_or_the_new(tiny_gguf, store):
    command = [sys.executable, "-c", KILLED_AT_EVERY_STEP, tiny_gguf, FIXTURE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    outcomes = result.stdout.splitlines()
    assert set(outcomes) == {"old gguf", "new hf"} and len(outcomes) > 10 and not list(store.glob("changes/*"))


def test_a_disk_that_fills_up(registry, weights, tiny_gguf, store, tmp_path):
    import resource

    def limit():
        """Writes past this size fail, as they do on a full disk."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(weights) // 3,) * 2)

    creating.create_from_disk("tiny:1b", parse(f"FROM {FIXTURE}"), tmp_path, None, quiet)
    before = listed()
    (tmp_path / "Modelfile").write_text(f"FROM {tiny_gguf}")
    for command in (["create", "tiny:1b", "-f", tmp_path], ["pull", "tiny:1b"]):
        result = run_cli(*command, preexec_fn=limit)
        assert result.returncode == 1 and f"Cannot write to {store}: {os.strerror(errno.EFBIG)}" in result.stderr
        assert listed() == before and gemmule.inspect("tiny:1b").format == "hf" and not list(store.glob("changes/*"))
    cli("pull", "tiny:1b")
    assert registry.starts_of(weights) == [0, len(weights) // 3] and gemmule.inspect("tiny:1b").format == "gguf"


def test_too_little_room_is_seen_first(registry, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(gemmule.OutputError, match="the disk has 1,000"):
        cli("pull", "tiny:1b")
    assert not registry.downloads


def test_two_pulls_share_one_download(registry, weights):
    is_waiting = threading.Event()
    registry.halfway = lambda: not is_waiting.wait(120)
    registry.publish("library/twin/latest", model=weights)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(pulling.pull, "tiny:1b", quiet)
        eventually(lambda: registry.downloads)
        pulling.pull("twin", lambda progress: progress.completed and is_waiting.set())
        first.result()
    assert registry.starts_of(weights) == [0] and sorted(listed()) == ["tiny:1b", "twin:latest"]


def test_a_removal_spares_what_another_change_needs(tiny_gguf, tmp_path):
    def create(name, text, report=quiet):
        creating.create_from_disk(name, parse(text), tmp_path, None, report)

    create("parent", f"FROM {tiny_gguf}")
    create("child", "FROM parent", lambda now: now.status == "writing manifest" and remove(catalogue.find("parent")))
    assert list(listed()) == ["child:latest"] and gemmule.inspect("child")

    names = ["Same", "same", "SAME", "a", "b", "c"]
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(create, names, (f"FROM {FIXTURE}\nSYSTEM {name}" for name in names)))
    assert len(listed()) == 5 and catalogue.find("same").model().text("system") in names[:3]
    assert all(gemmule.inspect(name) for name in names)


def test_leftovers_go_after_a_week(registry, store):
    cli("pull", "tiny:1b")
    old, recent = (partial_of(store, content) for content in (b"old", b"recent"))
    old.touch()
    for path in (old, *store.glob("blobs/*")):
        os.utime(path, (0, 0))
    recent.touch()
    cli("cp", "tiny:1b", "other")
    assert not old.exists() and recent.exists() and gemmule.inspect("other")
