"""A whole job: check it, find what is missing, and answer that."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import gemmule
from gemmule.batch.journal import Journal
from gemmule.batch.rows import DataSet, Row, key_of
from gemmule.batch.worker import JobConfig, RowResult, Worker
from gemmule.core.notices import notices
from gemmule.core.options.loading import LOAD_OPTIONS
from gemmule.runtime.embedding import check_options
from gemmule.runtime.fingerprint import Identity, identify
from gemmule.runtime.loading import check_load_options, check_sampling


@dataclass
class JobStats:
    rows: int
    finished: int
    failed: int
    resumed: int  # among the finished
    embeds: bool = False
    prompt_tokens: int = 0  # these three count the new rows
    cached_tokens: int = 0
    tokens: int = 0
    cut_off: int = 0
    first_error: str | None = None


def run_job(
    config: JobConfig,
    source: Path,
    out: Path,
    *,
    prompt: str | None,
    ray: str | None,
    retry_failed: bool,
    on_progress: Callable[[JobStats], None],
) -> JobStats:
    check_load_options(config.load_options)
    if out.exists() and source.exists() and out.samefile(source):
        raise gemmule.OutputError(f"{out} is the input. Name another output.")
    model = identify(config.source, config.load_options)
    _check_options(config, model)
    rows = DataSet(source, prompt, embeds=model.pooling is not None)
    config = _settled(config, model, rows)
    with Journal(out, _stored_settings(config, model.fingerprint, prompt)) as journal:
        journal.resume(rows, retry_failed)
        stats = JobStats(
            rows.count, len(journal.finished), journal.failed, resumed=len(journal.finished), embeds=rows.embeds
        )
        if stats.finished == stats.rows:
            return stats
        on_progress(stats)
        missing = (row for row in rows if key_of(row.id) not in journal.finished)
        with closing(_answers(config, missing, ray)) as answers:
            for answer in answers:
                if journal.write(answer.result, answer.digest):
                    _count(stats, answer)
                    on_progress(stats)
    if stats.finished != stats.rows:
        raise gemmule.PromptError(f"{source} changed while it was read. Run the same command again.")
    return stats


def _stored_settings(config: JobConfig, fingerprint: str, prompt: str | None) -> dict[str, Any]:
    """What a job must have in common with the one that it resumes. The fingerprint covers the model's files."""
    settings = {"model": fingerprint, "prompt": prompt, "system": config.system, "raw": config.raw or None}
    settings |= {name: config.load_options.get(name) for name, option in LOAD_OPTIONS.items() if option.shapes_answers}
    settings |= {name: value for name, value in config.sampling.items() if name != "speculate"}
    settings |= {name: value for name, value in asdict(config.embedding).items() if value}
    return settings | {"thinking": config.thinking or None}


def _check_options(config: JobConfig, model: Identity) -> None:
    check_sampling(config.sampling, model.vocabulary_size)
    embedding = config.embedding
    unused = asdict(embedding)
    if model.pooling:
        size = model.pooling.size(model.hidden_size)
        check_options(dict(model.pooling.prompts), size, embedding.prompt_name, embedding.dimensions)
        unused = {**config.sampling, "system": config.system, "raw": config.raw, "thinking": config.thinking}
        unused.pop("speculate", None)
    for name, value in unused.items():
        if value is not None and value is not False:
            kind = "an embedding model" if model.pooling else "no embedding model"
            raise gemmule.OptionError(f"{config.source} is {kind}, so it takes no --{name.replace('_', '-')}.")


def _settled(config: JobConfig, model: Identity, rows: DataSet) -> JobConfig:
    """With what the model's files decide."""
    if rows.with_images == rows.count and not model.takes_images:
        raise gemmule.UnsupportedError(
            f"{config.source} takes no images, and every row has one. Use a vision model; a GGUF also needs --mmproj."
        )
    if model.is_base and not (config.raw or config.thinking or config.system):
        notices.warning("%s is a base model, so it continues the text. --tuned applies a chat template.", config.source)
        config = replace(config, raw=True)
    return config


def _answers(config: JobConfig, rows: Iterable[Row], ray: str | None) -> Generator[RowResult, None, None]:
    if ray is not None:
        from gemmule.batch.cluster import cluster_answers

        yield from cluster_answers(config, rows, ray)
        return
    with closing(Worker(config)) as worker:
        yield from worker.answers(rows)


def _count(stats: JobStats, answer: RowResult) -> None:
    result = answer.result
    stats.finished += 1
    stats.prompt_tokens += result["prompt_tokens"]
    stats.cached_tokens += answer.cached_tokens
    stats.tokens += result.get("completion_tokens", 0)
    if result.get("finish_reason") == "length" or result.get("truncated"):
        stats.cut_off += 1
    if result["error"] is not None:
        stats.failed += 1
        stats.first_error = stats.first_error or f"{result['id']!r:.100}: {result['error']}"
