"""From what a user calls MODEL to a checkpoint: a source finds the files, a format reads them, a family names them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from gemmule.checkpoints import cache, drafter, gguf, hf, lora, sbs
from gemmule.checkpoints.checkpoint import Checkpoint, tuned_by_name
from gemmule.checkpoints.config import ModelConfig, read_config
from gemmule.checkpoints.drafter import DrafterCheckpoint
from gemmule.core import file_names
from gemmule.core.errors import OptionError
from gemmule.core.files import PathLike, as_path
from gemmule.core.settings import Settings
from gemmule.families import registry
from gemmule.formats.cache.container import read_index
from gemmule.formats.gguf.model import read_model
from gemmule.formats.hf.adapter import Adapter
from gemmule.formats.hf.folder import read_folder
from gemmule.formats.identify import identify
from gemmule.formats.sbs.reader import read_sbs
from gemmule.formats.tokenizer_files import find_tokenizer
from gemmule.sources.located import Located, Manifest
from gemmule.sources.locator import Locator, find_sentencepiece
from gemmule.tokenizer.base import TextSetup


def open_checkpoint(
    source: PathLike,
    *,
    tokenizer: PathLike | None = None,
    config: PathLike | None = None,
    mmproj: PathLike | None = None,
    adapter: PathLike | None = None,
    weights: bool = True,
) -> Checkpoint:
    """With `weights` false, the caller reads no tensor, and so none is downloaded."""
    given = {"tokenizer": tokenizer, "config": config, "mmproj": mmproj}
    tokenizer, config, mmproj = (None if value is None else as_path(value, name) for name, value in given.items())
    found, fine_tune = _locate(Locator(weights, ModelConfig.of), source, adapter)
    return _open(source, found, fine_tune, tokenizer, config, mmproj)


def open_draft(source: PathLike, weights: bool = True) -> Checkpoint | DrafterCheckpoint:
    """A drafter, or a model."""
    found, fine_tune = _locate(Locator(weights, _check_draft_config), source, None)
    return drafter.read(found) or _open(source, found, fine_tune, None, None, None)


def _check_draft_config(config: Settings) -> None:
    family = registry.drafted_by(config.get("model_type", str))
    if family and family.drafter:
        family.drafter.read_hf(config)
    else:
        ModelConfig.of(config)


def _open(
    source: PathLike,
    found: Located,
    fine_tune: Adapter | None,
    tokenizer: Path | None,
    config: Path | None,
    mmproj: Path | None,
) -> Checkpoint:
    places = [tokenizer, config, mmproj, found.mmproj]
    processor = None
    if fine_tune:  # it may have been trained with added tokens, a new template or other image settings
        places.append(fine_tune.folder)
        tokenizer = tokenizer or find_tokenizer(fine_tune.folder)
        processor = fine_tune.folder if file_names.has_processor(fine_tune.folder) else None
    checkpoint = _read(found, read_config(config) if config else None, tokenizer, mmproj, processor)
    checkpoint = replace(
        checkpoint,
        places=(*checkpoint.places, *filter(None, places)),
        find_sentencepiece=partial(find_sentencepiece, found, tokenizer),
    )
    if found.drafter and checkpoint.family.drafter:
        checkpoint = replace(checkpoint, drafter=Located(found.drafter, open=found.open))
    if found.manifest:
        checkpoint = _with_manifest(checkpoint, found.manifest)
    if checkpoint.tuned is None:
        checkpoint = replace(checkpoint, tuned=tuned_by_name(Path(source).name, found.path.name), tuned_is_guess=True)
    return lora.adapted(checkpoint, fine_tune) if fine_tune else checkpoint


def _locate(locator: Locator, source: PathLike, adapter: PathLike | None) -> tuple[Located, Adapter | None]:
    """A source that is an adapter leads to its base."""
    found = locator.locate(source, "The model")
    fine_tune = None if adapter is None else _open_adapter(locator.locate(adapter, "lora"))
    if found.path.name != file_names.ADAPTER_WEIGHTS:
        return found, fine_tune
    if fine_tune:
        raise OptionError(f"{source} is an adapter itself, so it takes no lora. Name its base as the model.")
    fine_tune = _open_adapter(found)
    return locator.locate_base(fine_tune.folder, fine_tune.base), fine_tune


def _open_adapter(found: Located) -> Adapter:
    return Adapter.open(found.open(found.path))


def _read(
    found: Located, config: Settings | None, tokenizer: Path | None, mmproj: Path | None, processor: Path | None
) -> Checkpoint:
    file = found.open(found.path)
    raw = sbs.read_raw(file, config, tokenizer)
    if raw:
        return raw
    kind = identify(file)
    if mmproj and kind != "gguf":
        raise OptionError(f"mmproj goes with a GGUF, and {found.path} is none. Leave the option out.")
    if kind in ("gguf", "cache") and config:
        raise OptionError(f"{found.path} describes itself, so it takes no config. Leave the option out.")
    match kind:
        case "gguf":
            model = read_model(file, found.open)
            return gguf.read(model, tokenizer, mmproj or found.mmproj, asked=bool(mmproj), open_file=found.open)
        case "cache":
            return cache.read(file, read_index(file), check=False)
        case "sbs":
            return sbs.read(read_sbs(file), config, tokenizer)
    return hf.read(read_folder(file, config, found.open), tokenizer, processor)


def _with_manifest(checkpoint: Checkpoint, manifest: Manifest) -> Checkpoint:
    def load_text() -> TextSetup:
        text = checkpoint.load_text()
        return replace(text, sampling={**text.sampling, **manifest.sampling}, system=manifest.system or None)

    return replace(
        checkpoint,
        spec=replace(checkpoint.spec, context=manifest.context or checkpoint.spec.context),
        load_text=load_text,
        tuned=manifest.chats or checkpoint.tuned,
        places=(*checkpoint.places, manifest.path),
    )
