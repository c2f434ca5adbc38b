"""Writing .sbs: today's layout, or the one without a table of contents that older builds of gemma.cpp read."""

import struct
from dataclasses import replace

import numpy as np

from gemmule.checkpoints import hf_vision
from gemmule.checkpoints.families import GEMMA4, IMAGE_DEFAULTS
from gemmule.checkpoints.sbs import config, container, records
from gemmule.checkpoints.sbs.layout import PREFIXES, SCALED, TYPE_NUMBERS, Blob, blobs_of
from gemmule.checkpoints.writers.output import Job, OutputFile, Written
from gemmule.checkpoints.writers.vocabulary import MAX_PADDING_ROWS, complete_sentencepiece
from gemmule.codecs import bf16
from gemmule.codecs.recoding import with_shift
from gemmule.codecs.tensor import Origin, Tensor
from gemmule.tokenizer.sentencepiece_proto import read_pieces

TYPES = ("sfp", "bf16", "f32")  # narrowest first


def plan_sbs(job: Job, layout: str | None) -> list[OutputFile]:
    _refuse_what_has_no_place(job)
    tokenizer = complete_sentencepiece(job, ".sbs")
    job = _without_padding_rows(job, len(read_pieces(tokenizer)))
    checkpoint = job.checkpoint
    end_of_turn = job.text.tokenizer.token_id("<end_of_turn>") or 1
    record = config.to_record(checkpoint, 0, end_of_turn)
    job.require_same(".sbs", hf_vision.describe(config.to_settings(job.out, record), checkpoint.family), ["context"])

    tensors = [_written(job, blob) for blob in blobs_of(checkpoint.spec)]
    if (layout or ("no-toc" if checkpoint.name == "paligemma" else "current")) == "no-toc":
        return [_without_toc(job, tensors), OutputFile(job.out.with_suffix(".spm"), [tokenizer], "tokenizer")]
    narrowest = min((each.tensor.format.name for each in tensors), key=TYPES.index)
    metadata = {
        "config": records.encode(replace(record, weight=TYPE_NUMBERS[narrowest])),
        "tokenizer": tokenizer,
        "toc": b"".join(records.encode(_toc_entry(each)) for each in tensors),
    }
    return [_file(job, {each.name: each for each in tensors} | metadata, directory_at_end=True)]


def _refuse_what_has_no_place(job: Job) -> None:
    checkpoint, images = job.checkpoint, job.checkpoint.images
    if not checkpoint.family.is_gemma:
        raise job.cannot(".sbs", "the Llama architecture")
    if checkpoint.family is GEMMA4:
        raise job.cannot(".sbs", "the Gemma 4 architecture")
    if "head" in checkpoint.tensors:
        raise job.cannot(".sbs", "the output head, which differs from the embedding table,")
    if any(name.startswith("layers.") and name.endswith(".bias") for name in checkpoint.tensors):
        raise job.cannot(".sbs", "the biases")
    if images:
        usual = IMAGE_DEFAULTS[images.style]
        if not np.allclose([*images.mean, *images.std, images.rescale], [*usual.mean, *usual.std, usual.rescale]):
            raise job.cannot(".sbs", "the normalisation of images")


def _without_padding_rows(job: Job, pieces: int) -> Job:
    """Vision models pad their table past the tokenizer, and gemma.cpp's have no such rows."""
    checkpoint = job.checkpoint
    if not (checkpoint.images and pieces < checkpoint.spec.vocabulary_size <= pieces + MAX_PADDING_ROWS):
        return job
    tensors = {**checkpoint.tensors, "embedding": checkpoint.tensors["embedding"].part(0, pieces)}
    return replace(
        job, checkpoint=replace(checkpoint, spec=replace(checkpoint.spec, vocabulary_size=pieces), tensors=tensors)
    )


def _written(job: Job, blob: Blob) -> Written:
    zeros = Tensor.computed(blob.shape[1:], lambda: np.zeros(blob.shape[1], np.float32), Origin())
    parts = {name: job.checkpoint.tensors.get(name, zeros) for name in blob.pieces}
    if blob.name.split("_")[-2] == "ns" or blob.name.startswith(
        ("c_final_norm", "key_norm", "query_norm", "mm_embed_norm")
    ):
        parts = {name: with_shift(tensor, 1.0) for name, tensor in parts.items()}
    kind, sources = _type_of(job, blob, list(parts.values())), list(parts.values())
    converted = job.recoder.to_sfp(sources) if kind == "sfp" else [job.recoder.to(tensor, kind) for tensor in sources]
    return Written(
        blob.name, blob.join(dict(zip(parts, converted, strict=True))), [tensor.origin for tensor in sources]
    )


def _type_of(job: Job, blob: Blob, parts: list[Tensor]) -> str:
    if blob.usual_type == "f32" or job.quantize == "f32":
        return "f32"
    if job.quantize:
        return job.quantize if blob.usual_type == "weight" else "bf16"
    if blob.usual_type == "weight" and all((part.format.name, part.scale) == ("sfp", parts[0].scale) for part in parts):
        return "sfp"
    if len(parts[0].shape) == 1:
        stored = replace(parts[0], shift=0.0).values()
        return "bf16" if np.array_equal(bf16.decode(bf16.encode(stored)), stored) else "f32"
    return max((job.lossless_type(part, ("bf16", "f32")) for part in parts), key=TYPES.index)


def _toc_entry(written: Written) -> records.TensorRecord:
    tensor, (rows, columns) = written.tensor, written.tensor.shape
    kind = (TYPE_NUMBERS[tensor.format.name], tensor.format.block_bytes)
    return records.TensorRecord(written.name, *kind, rows * columns, rows, columns, tensor.scale, columns)


def _without_toc(job: Job, tensors: list[Written]) -> OutputFile:
    keyed = [replace(each, name=PREFIXES[each.tensor.format.name] + each.name) for each in tensors]
    blobs: dict[str, bytes | Written] = {each.name: each for each in keyed}
    scale_of = {each.name: each.tensor.scale for each in tensors}
    scales = [scale_of[f"{name}_{index}"] for index in range(len(job.checkpoint.spec.layers)) for name in SCALED]
    if set(scales) != {1.0}:
        vision = job.checkpoint.spec.vision
        scales += [1.0] * len(SCALED) * (vision.layers if vision else 0)  # those builds want them, and ignore them
        blobs["Fscales"] = struct.pack(f"<{len(scales)}f", *scales)
    return _file(job, blobs, directory_at_end=False)


def _file(job: Job, blobs: dict[str, bytes | Written], directory_at_end: bool) -> OutputFile:
    if max(map(len, blobs)) > container.KEY_BYTES or len(blobs) > container.MAX_BLOBS:
        raise job.cannot(".sbs", "the number of layers")
    sizes = {key: len(blob) if isinstance(blob, bytes) else blob.tensor.byte_count for key, blob in blobs.items()}
    start, end = container.frame(sizes, directory_at_end)
    padded = [part for key, blob in blobs.items() for part in (blob, container.padding(sizes[key]))]
    return OutputFile(job.out, [start, *padded, end])
