"""What is done to a checkpoint's text side after its format has read it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.core.errors import UnsupportedError
from gemmule.core.notices import notices
from gemmule.families import registry
from gemmule.formats import tokenizer_files
from gemmule.formats.gguf.tokenizer import USE_ANOTHER
from gemmule.sources.located import Manifest
from gemmule.tokenizer.base import TextSetup


def _then(checkpoint: Checkpoint, change: Callable[[TextSetup], TextSetup]) -> Checkpoint:
    return replace(checkpoint, load_text=lambda: change(checkpoint.load_text()))


def with_checked_vocabulary(checkpoint: Checkpoint, named: Path | None = None) -> Checkpoint:
    """A tokenizer that was rebuilt from a GGUF's lists is refused. One from its own file may mean to differ."""
    family = checkpoint.family

    def check(text: TextSetup) -> TextSetup:
        fault = family.text.published and family.text.published.fault(text.tokenizer)
        if not fault:
            return text
        message = f"The tokenizer of {named or checkpoint.path} has {family.title}'s vocabulary, but {fault}."
        if checkpoint.format == "gguf" and not named:
            raise UnsupportedError(f"{message} {USE_ANOTHER}")
        is_stored = checkpoint.format == "cache" and not named
        notices.warning("%s %s", message, "Delete this cache, and load its source." if is_stored else USE_ANOTHER)
        return text

    return _then(checkpoint, check)


def with_tokenizer(checkpoint: Checkpoint, place: Path) -> Checkpoint:
    """In place of the one that it was stored with."""
    rules = registry.text_rules(checkpoint.family)
    path = tokenizer_files.require_tokenizer(place)

    def change(stored: TextSetup) -> TextSetup:
        tokenizer, adds_bos = tokenizer_files.read_tokenizer(path, rules)
        text = rules.applied(
            tokenizer,
            bos=tokenizer.token_id("<s>") if stored.bos is None else stored.bos,
            eos=tokenizer.token_id("</s>") if stored.eos is None else stored.eos,
            adds_bos=stored.adds_bos if stored.tokenizer.size else adds_bos,
            end_tokens=stored.end_tokens,
            template=tokenizer_files.read_template(path.parent) or stored.template,
            sampling=stored.sampling,
        )
        return replace(text, system=stored.system)

    return _then(checkpoint, change)


def with_manifest(checkpoint: Checkpoint, manifest: Manifest) -> Checkpoint:
    def change(text: TextSetup) -> TextSetup:
        template = text.template
        if manifest.renderer and not template:
            template = checkpoint.family.chat.template_of_renderer(manifest.renderer, checkpoint.spec)
            if template is None:
                notices.warning(
                    "%s has no chat template, and gemmule lacks Ollama's renderer %r. Chats get the format of %s.",
                    manifest.path,
                    manifest.renderer,
                    checkpoint.family.title,
                )
        sampling = {**text.sampling, **manifest.sampling}
        return replace(text, template=template, sampling=sampling, system=manifest.system or None)

    return replace(
        _then(checkpoint, change),
        spec=replace(checkpoint.spec, context=manifest.context or checkpoint.spec.context),
        tuned=manifest.chats or checkpoint.tuned,
        messages=manifest.messages,
        places=(*checkpoint.places, manifest.path),
    )
