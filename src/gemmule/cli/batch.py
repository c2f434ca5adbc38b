"""`gemmule batch`."""

import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gemmule.cli import options
from gemmule.cli.flags import with_flags
from gemmule.cli.output import fail, note
from gemmule.core.sampling import without_unset

if TYPE_CHECKING:
    from gemmule.batch.job import JobStats

LOG_SECONDS = 30  # between lines of progress, where stderr is no terminal


@with_flags
def batch(
    source: options.Source,
    data: Annotated[Path, Argument(metavar="INPUT", help="A folder of images, or a JSONL, CSV or Parquet table.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A JSONL file. The same command completes it after a kill.")],
    prompt: Annotated[
        str | None, Option(help='May name columns: "Classify: {text}". Default: "{prompt}", or "{text}" to embed.')
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster: auto, local or HOST:PORT.")] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Also do the rows again that failed.")] = False,
    system: options.System = None,
    raw: options.Raw = False,
    prompt_name: options.PromptName = None,
    dimensions: options.Dimensions = None,
    truncate: options.Truncate = False,
    *,
    load_options: options.LoadFlags,
    sampling: options.SamplingFlags,
) -> None:
    """Answer or embed every row of a data set, on this machine or a Ray cluster. Exits with 1 if a row failed."""
    thinking = sampling.pop("thinking")
    sampling = options.read_sampling(sampling)
    options.check_raw(raw, system, thinking)

    from gemmule.batch.embedding import EmbeddingOptions
    from gemmule.batch.job import run_job
    from gemmule.batch.worker import JobConfig

    embedding = EmbeddingOptions(prompt_name, dimensions, truncate)
    config = JobConfig(source, without_unset(load_options), without_unset(sampling), system, raw, thinking, embedding)
    try:
        with _Progress() as progress:
            stats = run_job(
                config, data, out, prompt=prompt, ray=ray, retry_failed=retry_failed, on_progress=progress.show
            )
    except KeyboardInterrupt:
        note("Interrupted. The same command resumes.")
        sys.exit(130)
    _summarise(stats, progress.seconds, out)


class _Progress(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._started = self._logged = time.monotonic()
        self._bar: Any = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def show(self, stats: "JobStats") -> None:
        text = f"{stats.finished:,} of {stats.rows:,} rows"
        if stats.failed:
            text += f", {stats.failed:,} failed"
        new = stats.finished - stats.resumed
        if new:
            left = timedelta(seconds=round((stats.rows - stats.finished) * self.seconds / new))
            text += f", {new / self.seconds:.3g} rows/s, {left} left"
        else:
            self._started = time.monotonic()
        if sys.stderr.isatty():
            self._draw(stats, text)
        elif not new or time.monotonic() > self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            note(text)

    def _draw(self, stats: "JobStats", text: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        if self._bar is None:
            self._bar = Progress(BarColumn(), "{task.description}", console=Console(stderr=True), refresh_per_second=2)
            self.enter_context(self._bar).add_task(text, total=stats.rows)
        self._bar.update(0, description=text, completed=stats.finished)


def _summarise(stats: "JobStats", seconds: float, out: Path) -> None:
    new = stats.finished - stats.resumed
    summary = f"{out}: {stats.rows:,} rows, {stats.failed:,} failed"
    if stats.resumed:
        summary += f", {stats.resumed:,} from an earlier run"
    if new:
        summary += f"; {new:,} in {seconds:.1f} s, {new / seconds:.3g} rows/s; {stats.prompt_tokens:,} prompt tokens"
        if not stats.embeds:
            summary += f" ({stats.cached_tokens:,} cached), {stats.tokens:,} generated"
    if stats.cut_off:
        summary += f"; {stats.cut_off:,} {'texts' if stats.embeds else 'answers'} were cut off"
    note(summary)
    if stats.failed:
        example = f" For example, {stats.first_error}" if stats.first_error else ""
        fail(f"{stats.failed:,} of {stats.rows:,} rows failed, each with its error. --retry-failed repeats.{example}")
