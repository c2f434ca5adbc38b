"""Every generation of .sbs, and the raw float32 file that came before them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from gemmule.checkpoints import hf_config, hf_text, hf_vision
from gemmule.checkpoints.checkpoint import Checkpoint, text_setup
from gemmule.checkpoints.families import GEMMA, Family, with_images
from gemmule.checkpoints.files import WeightFile, damaged
from gemmule.checkpoints.presets import PRESETS, preset
from gemmule.checkpoints.sbs import config as sbs_config
from gemmule.checkpoints.sbs.container import read_directory
from gemmule.checkpoints.sbs.layout import blobs_of
from gemmule.checkpoints.sbs.records import ModelRecord
from gemmule.checkpoints.sbs.stored import Stored, read_blob, read_records, stored_tensors
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import VISION, ModelSpec
from gemmule.tokenizer.base import MissingTokenizer, TextSetup, Tokenizer

EARLY_VOCABULARY = 256128
_RAW_ORDER = ("att_ein", "qkv_ein", "gating_ein", "linear_w", "pre_att_ns", "pre_ff_ns")


def read_sbs(file: WeightFile, config: Settings | None, tokenizer: Path | None) -> Checkpoint:
    directory = read_directory(file)
    stored, tuned = stored_tensors(file, directory), None
    if "config" in directory:
        record = read_records(file, "config", directory["config"], ModelRecord)[0]
        config, tuned = config or sbs_config.to_settings(file.path, record), sbs_config.is_tuned(record)
    config = config or _recognise(file, stored)
    if config is None:
        raise ModelFileError(
            f"{file.path} does not describe its model, and its sizes are those of no published one. "
            "Name its config.json with --config (config= in Python)."
        )
    return _checkpoint(file, stored, config, tuned, tokenizer, directory.get("tokenizer"))


def read_raw(file: WeightFile, config: Settings | None, tokenizer: Path | None) -> Checkpoint | None:
    """Gemma 1 with no header at all: only its length can tell. None if that fits no model."""
    published = [preset("gemma-2b"), preset("gemma-7b")] if file.size > 1 << 33 else []
    for candidate in [config] if config else published:
        if hf_config.read_family(candidate) is not GEMMA or candidate.has("vision_config"):
            continue
        described = hf_vision.describe(candidate, GEMMA)
        attention = described.layers[0].attention
        for rows, kv_heads in itertools.product(
            (described.vocabulary_size, EARLY_VOCABULARY), (attention.kv_heads, attention.heads)
        ):
            sizes = {blob.name: 4 * math.prod(blob.shape) for blob in blobs_of(_resized(described, rows, kv_heads))}
            if sum(sizes.values()) == file.size:
                layers = (f"{name}_{index}" for index in range(len(described.layers)) for name in _RAW_ORDER)
                names = ["c_embedding", "c_final_norm", *layers]
                starts = itertools.accumulate((sizes[name] for name in names), initial=0)
                stored = {
                    name: Stored(file, name, "f32", at, sizes[name]) for name, at in zip(names, starts, strict=False)
                }
                return replace(_checkpoint(file, stored, candidate, None, tokenizer, None), format="raw")
    return None


def _resized(spec: ModelSpec, vocabulary_size: int, kv_heads: int) -> ModelSpec:
    layers = (replace(layer, attention=replace(layer.attention, kv_heads=kv_heads)) for layer in spec.layers)
    return replace(spec, vocabulary_size=vocabulary_size, layers=tuple(layers))


def _fitted(spec: ModelSpec, stored: Mapping[str, Stored]) -> ModelSpec:
    """Files of one model differ in their table's rows, their key/value heads, and in having the image encoder."""
    attention, table, qkv = spec.layers[0].attention, stored.get("c_embedding"), stored.get("qkv_ein_0")
    one_each = qkv and qkv.holds(3 * attention.heads * attention.head_size * spec.hidden_size)
    rows = max(1, table.rows(spec.hidden_size)) if table else spec.vocabulary_size
    spec = _resized(spec, rows, attention.heads if one_each else attention.kv_heads)
    return with_images(spec, None, "gemma3") if spec.two_way == "images" and "img_pos_emb" not in stored else spec


def _faults(spec: ModelSpec, stored: Mapping[str, Stored]) -> Iterator[str]:
    blobs = blobs_of(spec, frozenset(stored))
    for blob in blobs:
        if blob.name not in stored:
            yield f"it lacks the tensor {blob.name}"
        elif not (found := stored[blob.name]).holds(math.prod(blob.shape)):
            yield f"the tensor {blob.name} has {found.size:,} bytes of {found.type}, which is not {list(blob.shape)}"
    for name in sorted(stored.keys() - {blob.name for blob in blobs}):
        yield f"nothing in its architecture uses the tensor {name}"


def _recognise(file: WeightFile, stored: Mapping[str, Stored]) -> Settings | None:
    """By the size of every tensor. Counting layers, as gemma.cpp does, mistakes three of the models."""
    fitting = (name for name in PRESETS if not any(_faults(_fitted(sbs_config.preset_spec(name), stored), stored)))
    return next((Settings(file.path, PRESETS[name]) for name in fitting), None)


def _checkpoint(
    file: WeightFile,
    stored: Mapping[str, Stored],
    config: Settings,
    tuned: bool | None,
    tokenizer: Path | None,
    embedded: tuple[int, int] | None,
) -> Checkpoint:
    family = hf_config.read_family(config)
    spec = replace(_fitted(hf_vision.describe(config, family), stored), tied_head=True)
    if not family.is_gemma or spec.layers[0].attention.bias:
        raise config.unsupported("this architecture in a .sbs file", "Use the config of a Gemma or a PaliGemma.")
    for fault in _faults(spec, stored):
        raise ModelFileError(f"{file.path} does not fit its config: {fault}. Check the config, or download it again.")

    shapes, tensors = spec.weight_shapes(), dict[str, Tensor]()
    for blob in blobs_of(spec, frozenset(stored)):
        tensor = stored[blob.name].tensor(blob.shape)
        if blob.pieces[0] in shapes:
            tensors |= blob.split(tensor, shapes)
        elif tensor.values().any():
            raise damaged(file.path, f"{blob.name} is not zero, though Gemma 3's projector has no bias")
    for name in shapes:
        if name.endswith("projector_norm") or (name.endswith("_norm") and not name.startswith(VISION)):
            tensors[name] = replace(tensors[name], shift=1.0)

    style = hf_vision.STYLES.get(config.values["model_type"])
    images = hf_vision.read_image_setup(None, config, style, spec.vision) if style and spec.vision else None
    load_text = partial(_text_setup, file, family, config, tokenizer, embedded)
    return Checkpoint(
        file.path,
        "sbs",
        family,
        spec,
        {name: tensors[name] for name in shapes},
        load_text,
        tuned,
        images,
        places=(file.path, *filter(None, [tokenizer_beside(file.path)])),
    )


def tokenizer_beside(path: Path) -> Path | None:
    names = (f"{path.stem}.spm", *hf_text.SENTENCEPIECE_FILES, "tokenizer.json")
    return next(filter(Path.is_file, map(path.with_name, names)), None)


def _text_setup(
    file: WeightFile, family: Family, config: Settings, override: Path | None, embedded: tuple[int, int] | None
) -> TextSetup:
    tokenizer: Tokenizer = MissingTokenizer(str(file.path))
    model = read_blob(file, "tokenizer", embedded) if embedded and not override else b"unavailable"
    path = hf_text.require_tokenizer(override) if override else tokenizer_beside(file.path)
    if model != b"unavailable":
        with hf_text.building_tokenizer(file.path):
            tokenizer = hf_text.sentencepiece_tokenizer(model, {}, {})
    elif path:
        tokenizer, _ = hf_text.read_tokenizer(path)
    ends = hf_config.text_config(config).token_ids("eos_token_id")
    # A config's ids are those of the published vocabulary, which this one may not be.
    ends = [token for token in ends if not tokenizer.size or token in tokenizer.control_tokens.values()]
    template = hf_text.read_template(path.parent) if path and override else None
    return text_setup(family, tokenizer, bos=2, eos=1, adds_bos=True, end_tokens=ends, template=template, sampling=None)
