"""`gemmule.convert`: any model that opens, in another format."""

import csv
import io
import os
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.converter import recoder
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.quantizing import merged
from gemmule.checkpoints.sbs.config import is_published
from gemmule.checkpoints.sources import PathLike, as_path, open_checkpoint
from gemmule.checkpoints.writers.output import Job, OutputFile, Written
from gemmule.codecs.recoding import check_finite
from gemmule.core.atomic import replacing
from gemmule.core.errors import OptionError, OutputError
from gemmule.core.notices import notices
from gemmule.families.templates import family_template
from gemmule.runtime.loading import thread_count
from gemmule.tokenizer.base import MissingTokenizer
from gemmule.tools.comparison import Verification
from gemmule.tools.exporting import (
    EXPORT_FORMATS,
    LiteRtOutput,
    checked_prefills,
    exportable,
    lengths_for,
    require_litert,
)

_TYPES: dict[str, tuple[str, ...]] = {
    "sbs": ("sfp", "bf16", "f32"),
    "gguf": ("q4_0", "q8_0", "bf16", "f32"),
    "hf": ("bf16", "f32"),
}
_TYPES |= dict.fromkeys(EXPORT_FORMATS, ("int8", "int4", "f32"))
_CHECKED_TOKENS = 16
_CSV_COLUMNS = ("source_name", "source_shape", "source_type", "output_name", "output_shape", "output_type", "scale")


@dataclass(frozen=True, kw_only=True)
class Conversion:
    files: list[str]
    byte_count: int
    command: str  # runs the result
    check: Verification | None = None  # of a LiteRT export


def convert(
    source: PathLike,
    out: PathLike,
    *,
    format: str | None = None,
    quantize: str | None = None,
    lora: PathLike | None = None,
    tokenizer: PathLike | None = None,
    mmproj: PathLike | None = None,
    config: PathLike | None = None,
    tuned: bool | None = None,
    metadata: PathLike | None = None,
    sbs_layout: str | None = None,
    prefill: int | Sequence[int] | None = None,
    context: int | None = None,
    check: bool = True,
    force: bool = False,
    threads: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> Conversion:
    """Write `source` as "sbs", "gguf", "hf", "tflite" or "litertlm"; by default the suffix of `out` decides.

    `prefill`, `context` and `check` are for the last two. `on_progress` counts bytes.
    """
    out, table = as_path(out, "The output"), None if metadata is None else as_path(metadata, "metadata")
    kind, quantize = _checked_choices(out, format, quantize, sbs_layout)
    prefills, progress = checked_prefills(prefill, context), on_progress or (lambda done, total: None)
    if kind in EXPORT_FORMATS:
        require_litert()
    elif prefills or context is not None:
        raise OptionError(f"prefill and context shape a LiteRT export, and {out} is {kind}. Leave them out.")
    _check_free([out, *filter(None, [table])], force, folder=out if kind == "hf" else None)
    coder = recoder(Compiler.from_environment(), thread_count(threads))
    checkpoint = open_checkpoint(source, tokenizer=tokenizer, config=config, mmproj=mmproj, adapter=lora)
    if checkpoint.vision_fault:
        notices.warning("Leaving out the image encoder. %s", checkpoint.vision_fault)
    if kind in EXPORT_FORMATS:
        prefills, context = lengths_for(checkpoint := exportable(checkpoint), prefills, context)
    checkpoint = replace(merged(checkpoint, coder), tuned=checkpoint.tuned if tuned is None else tuned)
    text, chats = checkpoint.load_text(), checkpoint.spec.two_way != "prefix"
    if chats and checkpoint.tuned and not text.template and text.tokenizer.size:
        text = replace(text, template=family_template(checkpoint.family.name, text.tokenizer, str(source)))
    if kind in ("sbs", "litertlm") and chats and checkpoint.tuned is None:
        notices.warning("%s has no chat template, so it is written as a base model. --tuned says otherwise.", source)
    if (kind, sbs_layout, checkpoint.name) == ("sbs", None, "gemma"):
        notices.warning("Today's gemma.cpp refuses Gemma 1. For an older build, use --sbs-layout no-toc.")
    if kind == "hf" and isinstance(text.tokenizer, MissingTokenizer):
        notices.warning("%s", text.tokenizer.message)

    job = Job(checkpoint, text, out, quantize, coder)
    if kind in EXPORT_FORMATS:
        assert context is not None
        options = {"tokenizer": tokenizer, "config": config, "mmproj": mmproj, "lora": lora}
        return _export(
            job, LiteRtOutput(job, kind, prefills, context), source, options, table, check, threads, progress
        )
    files = _plan(kind, job, sbs_layout)
    command = _command(kind, out, files, checkpoint, config or _config_of(checkpoint))
    if table:
        files.append(
            OutputFile(
                table, [_metadata_csv(part for file in files for part in file.parts if isinstance(part, Written))]
            )
        )
    targets = [out, *(file.path for file in files if file.path != out and (kind != "hf" or file.path == table))]
    _check_apart_from_source(targets, checkpoint)
    _check_free(targets, force, folder=out if kind == "hf" else None)
    total = sum(_size(part) for file in files for part in file.parts)
    with _partial_outputs(targets, total) as partials:
        _write(files, partials, total, progress)
    return Conversion(files=[str(file.path) for file in files], byte_count=total, command=command)


def _export(
    job: Job,
    output: LiteRtOutput,
    source: PathLike,
    options: Mapping[str, PathLike | None],
    table: Path | None,
    check: bool,
    threads: int | None,
    progress: Callable[[int, int], object],
) -> Conversion:
    from gemmule.tools.export_check import check_export

    out, targets, checked = job.out, [job.out, *filter(None, [table])], None
    _check_apart_from_source(targets, job.checkpoint)
    with _partial_outputs(targets, output.disk_bytes) as partials:
        output.write(partials[out], progress)
        if table:
            partials[table].write_bytes(_metadata_csv(output.written))
        if check:
            loading = {**options, "threads": threads}
            checked = check_export(partials[out], output.is_bundle, source, loading, max_tokens=_CHECKED_TOKENS)
            if not checked.ok:
                raise OutputError(
                    f"The export does not match {source}, so {out} was not written: {checked.summary()}. "
                    "Try a --quantize with more bits; --no-check writes it as it is."
                )
    named = [word for name, value in options.items() if value for word in (f"--{name}", str(value))]
    words = ["litert-lm", "run", out] if output.is_bundle else ["gemmule", "verify", out, "--against", source, *named]
    command, size = shlex.join(map(str, words)), out.stat().st_size
    return Conversion(files=list(map(str, targets)), byte_count=size, command=command, check=checked)


def _checked_choices(out: Path, format: str | None, quantize: str | None, layout: str | None) -> tuple[str, str | None]:
    suffix = out.suffix.lower().lstrip(".")
    # A folder's name may hold a dot, as in "gemma-1.1-it".
    kind = str(format or (suffix if suffix.isalpha() else "hf")).lower()
    if kind not in _TYPES:
        raise OptionError(
            f"Cannot tell how to write {out} as {kind!r}. Use --format sbs, gguf, tflite, litertlm or hf (a folder)."
        )
    if quantize is not None and str(quantize).lower() not in _TYPES[kind]:
        raise OptionError(f"{kind} cannot hold quantize={quantize!r}. Use one of: {', '.join(_TYPES[kind])}.")
    if layout is not None and (kind != "sbs" or layout not in ("current", "no-toc")):
        raise OptionError(f"sbs_layout is 'current' or 'no-toc', for .sbs alone, not {layout!r}.")
    return kind, quantize and quantize.lower()


def _plan(kind: str, job: Job, layout: str | None) -> list[OutputFile]:
    from gemmule.checkpoints.writers import gguf, hf, sbs  # slow to import

    return (
        sbs.plan_sbs(job, layout) if kind == "sbs" else gguf.plan_gguf(job) if kind == "gguf" else hf.plan_folder(job)
    )


def _check_free(paths: Sequence[Path], force: bool, folder: Path | None) -> None:
    if len({path.resolve() for path in paths}) < len(paths) or (
        folder and any(folder in path.parents for path in paths)
    ):
        raise OutputError(f"The outputs {', '.join(map(str, paths))} collide. Give each a place of its own.")
    for path in paths:
        if not path.absolute().parent.is_dir():
            raise OutputError(f"The folder {path.parent} does not exist. Create it first.")
        if not path.exists() or (path == folder and path.is_dir() and not any(path.iterdir())):
            continue
        if not force:
            raise OutputError(f"{path} exists. Use --force (force=True in Python) to replace it.")
        if not ((path / "config.json").is_file() if path == folder else path.is_file()):
            what = "a model's folder" if path == folder else "a file"
            raise OutputError(f"{path} is not {what}, so even --force does not replace it. Choose another name.")


def _check_apart_from_source(targets: Sequence[Path], checkpoint: Checkpoint) -> None:
    for target in (path.resolve() for path in targets if path.exists()):
        for place in (path.resolve() for path in checkpoint.places):
            in_source_folder = place == target.parent and target.suffix in (".safetensors", ".json", ".model", ".jinja")
            if target == place or target in place.parents or in_source_folder:
                raise OutputError(f"Writing {target} would replace the source's {place.name}. Choose another name.")


def _size(part: bytes | Written) -> int:
    return len(part) if isinstance(part, bytes) else part.tensor.byte_count


@contextmanager
def _partial_outputs(targets: Sequence[Path], total: int) -> Iterator[dict[Path, Path]]:
    """Everything is written under other names first. The main file or folder is the last to get its own."""
    if total > (free := shutil.disk_usage(targets[0].absolute().parent).free):
        raise OutputError(f"{targets[0]} needs {total / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB. Make room.")
    try:
        with ExitStack() as stack:
            yield {target: stack.enter_context(replacing(target)) for target in targets}
    except OSError as error:
        raise OutputError(f"Cannot write {targets[0]}: {error.strerror or error}. Nothing was changed.") from error


def _write(
    files: Sequence[OutputFile], partials: Mapping[Path, Path], total: int, progress: Callable[[int, int], object]
) -> None:
    done = 0
    for file in files:
        if (path := partials.get(file.path)) is None:
            path = partials[file.path.parent] / file.path.name
            path.parent.mkdir(exist_ok=True)
        with path.open("wb") as output:
            for chunk in _chunks(file):
                done += output.write(chunk)
                progress(done, total)
            output.flush()
            os.fsync(output.fileno())


def _chunks(file: OutputFile) -> Iterator[bytes | memoryview]:
    for part in file.parts:
        if isinstance(part, bytes):
            yield part
            continue
        for _, slab in part.tensor.slabs():
            check_finite(part.tensor, slab)
            yield slab.data


def _metadata_csv(written: Iterable[Written]) -> bytes:
    def text(value: str) -> str:  # a spreadsheet would run a cell that starts like a formula
        return "'" + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    def shape(sizes: Sequence[int]) -> str:
        return "x".join(map(str, sizes))

    writer = csv.writer(content := io.StringIO())
    writer.writerow(_CSV_COLUMNS)
    for part in written:
        output = (part.name, shape(part.tensor.shape), part.tensor.format.name, f"{part.tensor.scale:.9g}")
        writer.writerows(
            (text(each.name), shape(each.shape), each.type, *output) for each in dict.fromkeys(part.sources)
        )
    return content.getvalue().encode()


def _config_of(checkpoint: Checkpoint) -> Path | None:
    return checkpoint.path / "config.json" if checkpoint.format == "hf" else None


def _command(kind: str, out: Path, files: Sequence[OutputFile], checkpoint: Checkpoint, config: PathLike | None) -> str:
    words = ["gemmule", "run", str(out)]
    for file in files:
        words += [f"--{file.option}", str(file.path)] if file.option else []
    if kind == "sbs" and len(files) > 1:  # without a table of contents, the file describes nothing
        if not is_published(checkpoint.spec):
            words += ["--config", str(config or "CONFIG.json")]
        if checkpoint.spec.two_way != "prefix":
            words.append("--tuned" if checkpoint.tuned else "--base")
    return shlex.join(words + (["caption en", "--image", "photo.jpg"] if checkpoint.spec.two_way == "prefix" else []))
