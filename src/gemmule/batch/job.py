"""A whole job: check it, find what is missing, and answer that."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gemmule
from gemmule.batch.answers import Answer, Answerer, Task
from gemmule.batch.journal import Journal
from gemmule.batch.rows import DataSet, Row, key_of
from gemmule.core.notices import notices
from gemmule.runtime.fingerprint import identify
from gemmule.runtime.loading import check_load_options, check_sampling

# The files of the others are in the model's fingerprint, or they change no answer.
_SHAPING_OPTIONS = ("quantize", "precision", "pan_and_scan", "image_tokens")


@dataclass
class Tally:
    rows: int
    finished: int
    failed: int
    resumed: int  # among the finished
    prompt_tokens: int = 0  # these three count the new rows
    cached_tokens: int = 0
    tokens: int = 0
    cut_off: int = 0
    first_error: str | None = None


def run_job(
    task: Task,
    source: Path,
    out: Path,
    *,
    prompt: str | None,
    ray: str | None,
    retry_failed: bool,
    on_progress: Callable[[Tally], None],
) -> Tally:
    check_load_options(task.load_options)
    if out.exists() and source.exists() and out.samefile(source):
        raise gemmule.OutputError(f"{out} is the input. Name another output.")
    rows = DataSet(source, prompt)
    task, model = _settled(task, rows)
    settings: dict[str, Any] = {"model": model, "prompt": prompt, "system": task.system, "raw": task.raw or None}
    settings |= {name: task.load_options.get(name) for name in _SHAPING_OPTIONS}
    settings |= {name: value for name, value in task.sampling.items() if name != "speculate"}
    with Journal(out, settings | {"thinking": task.thinking or None}) as journal:
        journal.resume(rows, retry_failed)
        tally = Tally(rows.count, len(journal.finished), journal.failed, resumed=len(journal.finished))
        if tally.finished == tally.rows:
            return tally
        on_progress(tally)
        with closing(_answers(task, (row for row in rows if key_of(row.id) not in journal.finished), ray)) as answers:
            for answer in answers:
                if journal.write(answer.result, answer.digest):
                    _count(tally, answer)
                    on_progress(tally)
    if tally.finished != tally.rows:
        raise gemmule.PromptError(f"{source} changed while it was read. Run the same command again.")
    return tally


def _settled(task: Task, rows: DataSet) -> tuple[Task, str]:
    """With what the model's files decide, and its fingerprint."""
    model = identify(task.source, task.load_options)
    check_sampling(task.sampling, model.vocabulary_size)
    if rows.with_images == rows.count and not model.takes_images:
        raise gemmule.UnsupportedError(
            f"{task.source} takes no images, and every row has one. Use a vision model; a GGUF also needs --mmproj."
        )
    if model.is_base and not (task.raw or task.thinking or task.system):
        notices.warning("%s is a base model, so it continues the text. --tuned applies a chat template.", task.source)
        task = replace(task, raw=True)
    return task, model.fingerprint


def _answers(task: Task, rows: Iterable[Row], ray: str | None) -> Generator[Answer, None, None]:
    if ray is not None:
        from gemmule.batch.cluster import cluster_answers

        yield from cluster_answers(task, rows, ray)
        return
    with closing(Answerer(task)) as answerer:
        yield from answerer.answers(rows)


def _count(tally: Tally, answer: Answer) -> None:
    result = answer.result
    tally.finished += 1
    tally.prompt_tokens += result["prompt_tokens"]
    tally.cached_tokens += answer.cached_tokens
    tally.tokens += result["completion_tokens"]
    tally.cut_off += result["finish_reason"] == "length"
    if result["error"] is not None:
        tally.failed += 1
        tally.first_error = tally.first_error or f"{result['id']!r:.100}: {result['error']}"
