"""`gemmule.verify`: does a model compute what the reference computes?"""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmule.api.conversion import convert
from gemmule.api.footprint import check_formats
from gemmule.api.images import open_image
from gemmule.api.loading import load, thread_count
from gemmule.api.reference import Reference, import_reference
from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.converter import recoder
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.quantizing import merged, quantized
from gemmule.checkpoints.sources import PathLike, open_checkpoint
from gemmule.engine.sampling import number, whole_number
from gemmule.errors import OptionError, UnsupportedError
from gemmule.prompts.messages import image_list

IMAGE_PROMPT = "describe this image"
DEFAULT_PROMPT = (
    "A lighthouse keeper wrote down the weather three times a day for forty years. When the tower was automated, "
    "his notebooks went to the town library, where"
)


@dataclass(frozen=True)
class TensorError:
    name: str
    max_difference: float
    relative_rms: float  # of the difference, to that of the other file's values


@dataclass(frozen=True, kw_only=True)
class Verification:
    ok: bool  # the logits and any image features agree within atol, and so do the greedy answers
    reference: str
    positions: int
    atol: float
    max_difference: float
    image_difference: float | None  # in the image encoder's output, as a share of its largest value
    mean_kl: float
    top1_agreement: float
    text: str
    reference_text: str  # up to and including the first token that differs
    tensors: list[TensorError]  # with `against`: every weight that both files have

    def __bool__(self) -> bool:
        return self.ok


def verify(
    source: PathLike,
    *,
    against: PathLike | None = None,
    prompt: str | list[int] | None = None,
    images: Sequence[Any] = (),
    atol: float = 1e-3,
    max_tokens: int = 16,
    **options: Any,
) -> Verification:
    """Compare the logits of a raw prompt and its greedy answer with transformers, or with another model's file.

    `options` are those of `load`, and apply to `source`. Both sides run in float32 unless `precision` says otherwise.
    """
    atol, max_tokens = number("atol", atol, 0, np.inf), whole_number("max_tokens", max_tokens, 1)
    if against is None:
        import_reference()
    pictures = [open_image(image) for image in image_list(images)]
    prompt = (IMAGE_PROMPT if pictures else DEFAULT_PROMPT) if prompt is None else prompt
    with load(source, **{"precision": "float32", **options}) as model:
        read = model._reader.raw(prompt, pictures)
        ids, our_features = read.tokens, read.embeddings
        answer = model.generate(
            prompt, images=pictures, max_tokens=max_tokens, temperature=0, repetition_penalty=1
        ).tokens
        tokens = ids + answer[:-1]
        ours = model._score(replace(read, tokens=tokens), None)

    if against is None:
        crops = any(model._reader.images.grid(picture).views > 1 for picture in pictures) and model.family == "gemma3"
        with _transformers(source, options, bool(pictures)) as (name, reference):
            theirs, their_features = reference.run(tokens, len(ids), pictures, crops)
    else:
        name = str(against)
        shared: dict[str, Any] = {key: options.get(key) for key in ("threads", "pan_and_scan")}
        with load(against, precision="float32", **shared) as other:
            their_features, _ = other._reader.images.encode_all(other._reader.images.open(pictures))
            if (
                getattr(their_features, "shape", 0) != getattr(our_features, "shape", 0)
                or max(tokens) >= other.vocabulary_size
            ):
                raise OptionError(f"{source} and {against} read this prompt differently. Compare files of one model.")
            other._reader.check_length(len(tokens))
            theirs = other._score(replace(read, tokens=tokens, embeddings=their_features), None)
    image_difference = None
    if our_features is not None and their_features is not None:
        image_difference = float(np.abs(our_features - their_features).max() / np.abs(their_features).max())
    # Converters cut the rows that pad a table past the tokenizer's last id.
    width = min(ours.shape[1], theirs.shape[1])
    if max(ours.shape[1], theirs.shape[1]) > width + 128:
        raise OptionError(
            f"{source} has {ours.shape[1]} tokens and {against} has {theirs.shape[1]}. Compare files of one model."
        )
    ours, theirs = ours[:, :width], theirs[:, :width]

    # While the answers agree, the reference's choice after our tokens is its own greedy answer.
    their_answer = theirs[len(ids) - 1 :].argmax(axis=1).tolist()
    differing = [index for index, token in enumerate(answer) if token != their_answer[index]]
    difference = float(np.abs(ours - theirs).max())
    return Verification(
        ok=max(difference, image_difference or 0) <= atol and not differing,
        reference=name,
        positions=len(tokens),
        atol=atol,
        max_difference=difference,
        image_difference=image_difference,
        mean_kl=float(np.mean([_kl(p, q) for p, q in zip(theirs, ours, strict=True)])),
        top1_agreement=float(np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))),
        tensors=[] if against is None else _tensor_errors(source, against, options),
        text=model.detokenize(answer),
        reference_text=model.detokenize(their_answer[: differing[0] + 1] if differing else their_answer),
    )


def _open(source: PathLike, options: Mapping[str, Any]) -> Checkpoint:
    return open_checkpoint(
        source, config=options.get("config"), mmproj=options.get("mmproj"), adapter=options.get("lora")
    )


@contextmanager
def _transformers(source: PathLike, options: Mapping[str, Any], with_images: bool) -> Iterator[tuple[str, Reference]]:
    """On the files themselves if it can, since only that checks how we read them."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            named = "transformers", Reference(_open(source, options), with_images)
        except UnsupportedError:
            files: dict[str, Any] = {name: options.get(name) for name in ("config", "mmproj", "lora", "tokenizer")}
            convert(source, folder, format="hf", quantize="f32", **files)
            named = (
                "transformers, on a copy that gemmule converted",
                Reference(open_checkpoint(Path(folder)), with_images),
            )
        yield named


def _tensor_errors(source: PathLike, against: PathLike, options: Mapping[str, Any]) -> list[TensorError]:
    coder = recoder(Compiler.from_environment(), thread_count(options.get("threads")))
    quantize = check_formats(options.get("quantize"), "fast")
    ours, theirs = merged(quantized(_open(source, options), quantize, coder), coder), merged(_open(against, {}), coder)
    errors = []
    for name, mine in ours.tensors.items():
        if (other := theirs.tensors.get(name)) is None or other.shape[-1] != mine.shape[-1]:
            continue
        largest = wrong = total = 0.0
        rows, step = min(mine.rows, other.rows), max(1, (1 << 22) // mine.shape[-1])
        for start in range(0, rows, step):
            a, b = (
                coder.floats(each, start, min(rows, start + step)) + np.float32(each.shift) for each in (mine, other)
            )
            largest = max(largest, float(np.abs(a - b).max()))
            wrong, total = wrong + float(np.square(a - b).sum()), total + float(np.square(b).sum())
        errors.append(TensorError(name, largest, math.sqrt(wrong / (total or 1))))
    return errors


def _kl(reference: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    shifted = (logits.astype(np.float64) - logits.max() for logits in (reference, other))
    p, q = (logits - np.log(np.exp(logits).sum()) for logits in shifted)
    return float((np.exp(p) * (p - q)).sum())
