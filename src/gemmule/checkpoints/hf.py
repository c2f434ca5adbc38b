"""A checkpoint from a Hugging Face folder, and as one that transformers loads."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.config import ModelConfig
from gemmule.checkpoints.writing import WriteRequest
from gemmule.codecs.recoding import with_shift
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import GemmuleError
from gemmule.core.file_names import PROCESSOR_FILES
from gemmule.core.settings import Settings
from gemmule.families import registry
from gemmule.families.family import Tower
from gemmule.formats.hf.folder import DTYPES, Folder, folder_files, read_processor
from gemmule.formats.hf.names import HEAD, TOWER_PREFIXES
from gemmule.formats.hf.text import read_text_setup, text_files
from gemmule.formats.output import OutputFile, lossless_type
from gemmule.formats.tokenizer_files import read_template

_TARGET = "A Hugging Face config"


def read(folder: Folder, tokenizer: Path | None, processor: Path | None) -> Checkpoint:
    """The paths stand in for the folder's own files."""
    config = ModelConfig.of(folder.config)
    family = config.decoder
    spec = config.decoder_spec(has_head=HEAD in folder.tensors)
    stored = family.hf.split(folder.tensors)
    of_tower = {name: stored[name] for name in stored if config.tower and name.startswith(TOWER_PREFIXES)}
    of_decoder = {name: stored[name] for name in stored if name not in of_tower}
    rules = registry.text_rules(family)
    decoder = Checkpoint(
        path=folder.path,
        format="hf",
        family=family,
        spec=spec,
        tensors=family.weights.claim("hf", of_decoder, spec.weight_shapes(), spec, folder.weights),
        load_text=partial(read_text_setup, folder.path, (config.whole, config.text), rules, tokenizer),
        tuned=True if read_template(folder.path) else None,
        places=(folder.weights, folder.path),
    )
    tower = config.tower
    if tower is None:
        return decoder
    try:
        spec = tower.read_hf(spec, config.whole, config.text)
        assert spec.vision
        images = tower.read_processor(read_processor(processor or folder.path), config.whole, spec.vision)
        shapes = spec.vision.weight_shapes(spec.hidden_size)
        return decoder.with_tower(
            tower, spec, images, tower.weights.claim("hf", of_tower, shapes, spec, folder.weights)
        )
    except GemmuleError as error:
        if not tower.is_optional:
            raise
        return replace(decoder, vision_fault=str(error))


def plan(request: WriteRequest) -> list[OutputFile]:
    checkpoint = request.checkpoint
    tower = checkpoint.family.tower
    request.require_plain_weights(_TARGET)
    config = _config(request)
    read_back = ModelConfig.of(Settings(request.out, config)).spec(has_head="head" in checkpoint.tensors)
    request.require_same(_TARGET, read_back)
    others = text_files(request.vocabulary, tower.hf_tokens if tower else {})
    if tower and checkpoint.images and checkpoint.spec.vision:
        others |= zip(PROCESSOR_FILES, tower.write_processor(checkpoint.images, checkpoint.spec.vision), strict=True)
    return folder_files(request.out, config, _tensors(request), others)


def _tensors(request: WriteRequest) -> dict[str, Tensor]:
    family = request.checkpoint.family
    spec = request.checkpoint.spec
    stored = {}
    for name, tensor in request.checkpoint.tensors.items():
        place = family.weights.stored(name, "hf")
        tensor = with_shift(tensor, place.shift)
        tensor = request.recoder.to(tensor, request.quantize or lossless_type(tensor, list(DTYPES)))
        stored[place.name] = place.layout.store(tensor, spec)
    prefixes = family.tower.hf_prefixes if family.tower else {}
    return {_as_published(name, prefixes): each for name, each in family.hf.fuse(stored, spec, request.recoder).items()}


def _as_published(name: str, prefixes: Mapping[str, str]) -> str:
    """Every version of transformers reads that spelling."""
    head, dot, rest = name.partition(".")
    return prefixes.get(head + dot, head + dot) + rest


def _config(request: WriteRequest) -> dict[str, Any]:
    family = request.checkpoint.family
    spec = request.checkpoint.spec
    shared = {"tie_word_embeddings": spec.tied_head, "bos_token_id": request.text.bos, "eos_token_id": request.text.eos}
    text = {"model_type": family.hf.model_types[0], **shared, **family.hf.write(spec)}
    tower = family.tower
    if tower is None:
        return text
    model_type = next(iter(tower.hf_types))
    return {"model_type": model_type, **shared, **tower.write_hf(spec, text, _image_token_ids(request, tower))}


def _image_token_ids(request: WriteRequest, tower: Tower) -> dict[str, int]:
    """A slot that the tokenizer lacks takes the id after its last, where transformers will add it."""
    images = request.checkpoint.images
    assert images
    tokenizer = request.text.tokenizer
    pieces = {"image_token": tower.image_format.slot, **tower.hf_tokens}
    stated = {"boi_token": images.begin_token, "eoi_token": images.end_token, "image_token": images.slot_token}
    return {
        name: tokenizer.token_id(pieces[name]) or stated[name] or tokenizer.size for name in stated if name in pieces
    }
