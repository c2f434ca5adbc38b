"""`gemmule convert`."""

import signal
import sys
from typing import Annotated, Any

from typer import Argument, Option

import gemmule
from gemmule.cli import options
from gemmule.cli.flags import load_flags, with_flags
from gemmule.cli.output import byte_size, note, write


@with_flags
def convert(
    source: options.Source,
    out: Annotated[str, Argument(metavar="OUT", help="A .sbs, .gguf, .tflite or .litertlm file, or a folder.")],
    kind: Annotated[
        str | None, Option("--format", help="sbs, gguf, hf, tflite or litertlm. Default: by OUT's suffix.")
    ] = None,
    quantize: Annotated[
        str | None,
        Option(
            help="sfp (.sbs), q4_0 or q8_0 (GGUF), bf16 or f32; by default as stored. "
            "For LiteRT: int8 (the default), int4 or f32."
        ),
    ] = None,
    metadata: Annotated[str | None, Option(metavar="F.csv", help="Also list the tensors, before and after.")] = None,
    sbs_layout: Annotated[str | None, Option(help="current, or no-toc for older builds of gemma.cpp.")] = None,
    prefill: Annotated[list[int] | None, Option(help="LiteRT: the tokens of a prefill signature. Repeatable.")] = None,
    context: Annotated[int | None, Option(help="LiteRT: the tokens that the cache holds.")] = None,
    check: Annotated[bool, Option(help="LiteRT: run the export, and compare it with its source.")] = True,
    force: Annotated[bool, Option("--force", help="Replace an existing output.")] = False,
    *,
    load_options: Annotated[dict[str, Any], load_flags("lora", "tokenizer", "mmproj", "config", "tuned", "threads")],
) -> None:
    """Write a model as .sbs, GGUF, a folder or for LiteRT, with any LoRA merged. Prints the command that runs it."""
    from rich import progress  # slow to import
    from rich.console import Console

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the partial file is removed
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    with progress.Progress(
        "Converting", *columns, console=Console(stderr=True), disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("", total=None)
        result = gemmule.convert(
            source,
            out,
            format=kind,
            quantize=quantize,
            metadata=metadata,
            sbs_layout=sbs_layout,
            prefill=prefill,
            context=context,
            check=check,
            force=force,
            on_progress=lambda done, total: bar.update(task, completed=done, total=total),
            **load_options,
        )
    if result.check:
        note(f"In LiteRT's interpreter, it agrees with its source: {result.check.summary()}.")
    note(f"Wrote {', '.join(result.files)} ({byte_size(result.byte_count)}). To run it:")
    write(result.command + "\n", sys.stdout)
