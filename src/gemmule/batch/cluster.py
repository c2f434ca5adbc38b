"""Rows through Ray Data, which schedules the actors and runs a lost task again."""

import contextlib
import logging
import os
import pickle
import socket
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gemmule
from gemmule.batch.rows import Row
from gemmule.batch.worker import JobConfig, RowResult, Worker
from gemmule.core.errors import missing_extra
from gemmule.core.machine import default_threads
from gemmule.core.options.loading import LOAD_OPTIONS

# The driver holds one wave of rows, and the actors load the model again for each.
WAVE_ROWS = 100_000
WAVE_BYTES = 256 << 20
# A task's results come together, and a lost task is done again whole.
TASK_ROWS = 48
IMAGE_TASK_ROWS = 8
TASKS_AT_ONCE = 2  # in one actor, so that its engine stays full while a task ends
CONNECT_SECONDS = 10


class _Actor:
    """One engine. An error of the whole job goes back as data, since Ray would try the task again."""

    def __init__(self, config: JobConfig, cpus: int) -> None:
        threads = config.load_options.get("threads") or min(cpus, default_threads())
        self._config = replace(config, load_options={**config.load_options, "threads": threads})
        self._worker: Worker | None = None
        self._loading = threading.Lock()
        self._error: gemmule.GemmuleError | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        outcome: list[RowResult] | gemmule.GemmuleError
        try:
            with self._loading:
                self._worker = self._worker or Worker(self._config)
            outcome = list(self._worker.answers(row for rows in batch["rows"] for row in _unpacked(rows)))
        except gemmule.GemmuleError as error:
            self._error = self._error or type(error)(f"On the worker {socket.gethostname()}: {error}")
            outcome = self._error
        return {"answers": [_packed(outcome)]}


def _packed(value: object) -> str:
    """As text: Arrow has no column for ids of mixed types, and NumPy cuts zeros off the end of bytes."""
    return pickle.dumps(value).hex()


def _unpacked(text: str) -> Any:
    return pickle.loads(bytes.fromhex(text))


def cluster_answers(config: JobConfig, rows: Iterable[Row], address: str) -> Iterator[RowResult]:
    with _connected(address) as ray:
        options = {
            name: _anywhere(value) if LOAD_OPTIONS[name].path else value for name, value in config.load_options.items()
        }
        config = replace(config, source=_anywhere(config.source), load_options=options)
        for wave in _waves(rows):
            actors, needs = _placement(ray.nodes(), config)
            parts = [{"rows": _packed(part)} for part in _parts(wave, actors)]
            actors = min(actors, len(parts))
            pool = ray.data.ActorPoolStrategy(
                min_size=1,  # so that it goes on without a node that is lost
                max_size=actors,
                initial_size=actors,
                max_tasks_in_flight_per_actor=TASKS_AT_ONCE,
                enable_true_multi_threading=True,
            )
            answered = ray.data.from_items(parts, override_num_blocks=len(parts)).map_batches(
                _Actor,
                fn_constructor_args=(config, needs["num_cpus"]),
                batch_size=None,
                compute=pool,
                max_concurrency=TASKS_AT_ONCE,
                scheduling_strategy="SPREAD",
                **needs,
            )
            for batch in answered.iter_batches(batch_size=None, prefetch_batches=0):
                for outcome in map(_unpacked, batch["answers"]):
                    if isinstance(outcome, Exception):
                        raise outcome
                    yield from outcome


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray.data
    except ImportError as error:
        raise missing_extra("--ray", "ray", error.name) from None
    try:
        if address not in ("auto", "local"):  # Ray itself would wait for minutes
            host, _, port = address.rpartition(":")
            if "://" in host or not port.isdecimal() or int(port) > 65535:
                raise gemmule.OptionError(f"--ray takes auto, local or the head node's HOST:PORT, not {address!r}.")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except OSError as error:
        raise gemmule.OptionError(
            f"No Ray cluster answers at {address!r}. Start one with `ray start --head`, or use --ray local."
        ) from error
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield ray
    except ray.exceptions.RayError as error:
        raise gemmule.StateError(
            f"Ray gave up: {str(error).strip().splitlines()[-1]} Check that every node has this version of gemmule. "
            "The same command resumes."
        ) from error
    finally:
        ray.shutdown()


def _anywhere(name: str) -> str:
    """Workers have other working folders."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def _waves(rows: Iterable[Row]) -> Iterator[list[Row]]:
    wave = []
    size = 0
    for row in rows:
        wave.append(row)
        size += len(row.prompt) + sum(map(len, (*row.images, *row.sounds, *row.videos)))
        if len(wave) == WAVE_ROWS or size > WAVE_BYTES:
            yield wave
            wave = []
            size = 0
    if wave:
        yield wave


def _parts(wave: list[Row], actors: int) -> list[list[Row]]:
    most = IMAGE_TASK_ROWS if any(row.images or row.sounds or row.videos for row in wave) else TASK_ROWS
    size = max(1, min(most, len(wave) // (2 * TASKS_AT_ONCE * actors)))
    return [wave[start : start + size] for start in range(0, len(wave), size)]


def _placement(nodes: list[dict[str, Any]], config: JobConfig) -> tuple[int, dict[str, int]]:
    """How many actors, and what each takes: a GPU, or else as many CPUs as the smallest node has."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    cpus = [int(node["CPU"]) for node in resources if node.get("CPU", 0) >= 1]
    gpus = int(sum(node.get("GPU", 0) for node in resources))
    device = config.load_options.get("device", "")
    if device.startswith("torch:cuda") or (device == "auto" and gpus):
        actors = gpus
        needs = {"num_cpus": 1, "num_gpus": 1}
        lack = "a GPU"
    else:
        each = config.load_options.get("threads") or min(cpus, default=1)
        actors = sum(count // each for count in cpus)
        needs = {"num_cpus": each}
        lack = f"{each} CPUs"
    if not actors:
        raise gemmule.OptionError(f"No node of the Ray cluster has {lack}. Add one, or change --threads or --device.")
    return actors, needs
