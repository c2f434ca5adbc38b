"""`gemmule batch`."""

import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gemmule.cli import options
from gemmule.cli.options import LOAD_OPTIONS, pick
from gemmule.cli.output import fail, note

if TYPE_CHECKING:
    from gemmule.batch.job import Tally

LOG_SECONDS = 30  # between lines of progress, where stderr is no terminal


def batch(
    source: options.Source,
    data: Annotated[Path, Argument(metavar="INPUT", help="A folder of images, or a JSONL, CSV or Parquet table.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A JSONL file. The same command completes it after a kill.")],
    prompt: Annotated[str | None, Option(help='May name columns: "Classify: {text}". Default: "{prompt}".')] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster: auto, local or HOST:PORT.")] = None,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Also do the rows again that failed.")] = False,
    system: options.System = None,
    raw: options.Raw = False,
    quantize: options.Quantize = None,
    precision: options.Precision = "fast",
    context: options.Context = None,
    memory: options.Memory = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    draft: options.Draft = None,
    lora: options.Lora = None,
    tokenizer: options.Tokenizer = None,
    mmproj: options.Mmproj = None,
    config: options.Config = None,
    weights_cache: options.WeightsCache = None,
    tuned: options.Tuned = None,
    pan_and_scan: options.PanAndScan = None,
    image_tokens: options.ImageTokens = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    ignore_eos: options.IgnoreEos = False,
    repetition_penalty: options.RepetitionPenalty = None,
    repeat_last_n: options.RepeatLastN = None,
    presence_penalty: options.PresencePenalty = None,
    frequency_penalty: options.FrequencyPenalty = None,
    logit_bias: options.LogitBias = None,
    logprobs: options.Logprobs = None,
    json_schema: options.JsonSchema = None,
    thinking: options.Thinking = None,
    speculate: options.Speculate = True,
) -> None:
    """Answer every row of a data set, on this machine or a Ray cluster. Exits with 1 if a row failed."""
    load_options, sampling = _given(pick(locals(), LOAD_OPTIONS)), _given(options.sampling_options(locals()))
    options.check_raw(raw, system, thinking)

    from gemmule.batch.answers import Task
    from gemmule.batch.job import run_job

    task = Task(source, load_options, sampling, system, raw, thinking)
    try:
        with _Progress() as progress:
            tally = run_job(
                task, data, out, prompt=prompt, ray=ray, retry_failed=retry_failed, on_progress=progress.show
            )
    except KeyboardInterrupt:
        note("Interrupted. The same command resumes.")
        sys.exit(130)
    _summarise(tally, progress.seconds, out)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class _Progress(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._started = self._logged = time.monotonic()
        self._bar: Any = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def show(self, tally: "Tally") -> None:
        text = f"{tally.finished:,} of {tally.rows:,} rows" + f", {tally.failed:,} failed" * bool(tally.failed)
        if new := tally.finished - tally.resumed:
            left = timedelta(seconds=round((tally.rows - tally.finished) * self.seconds / new))
            text += f", {new / self.seconds:.3g} rows/s, {left} left"
        else:
            self._started = time.monotonic()
        if sys.stderr.isatty():
            self._draw(tally, text)
        elif not new or time.monotonic() > self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            note(text)

    def _draw(self, tally: "Tally", text: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        if self._bar is None:
            self._bar = Progress(BarColumn(), "{task.description}", console=Console(stderr=True), refresh_per_second=2)
            self.enter_context(self._bar).add_task(text, total=tally.rows)
        self._bar.update(0, description=text, completed=tally.finished)


def _summarise(tally: "Tally", seconds: float, out: Path) -> None:
    new = tally.finished - tally.resumed
    summary = f"{out}: {tally.rows:,} rows, {tally.failed:,} failed"
    summary += f", {tally.resumed:,} from an earlier run" * bool(tally.resumed)
    if new:
        summary += f"; {new:,} in {seconds:.1f} s, {new / seconds:.3g} rows/s; {tally.prompt_tokens:,} prompt tokens"
        summary += f" ({tally.cached_tokens:,} cached), {tally.tokens:,} generated"
    note(summary + f"; {tally.cut_off:,} answers were cut off" * bool(tally.cut_off))
    if tally.failed:
        example = f" For example, {tally.first_error}" if tally.first_error else ""
        fail(f"{tally.failed:,} of {tally.rows:,} rows failed, each with its error. --retry-failed repeats.{example}")
