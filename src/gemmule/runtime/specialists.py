"""What a checkpoint is beyond its family, which only its files' contents tell."""

import contextlib
from collections.abc import Callable
from functools import cache

from gemmule.chat.format import ChatFormat
from gemmule.chat.judge import Judge
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.core.capabilities import Capabilities
from gemmule.core.errors import GemmuleError
from gemmule.families.specialists import lookup
from gemmule.families.specialists.specialist import Evidence
from gemmule.tokenizer.base import TextSetup


def chat_type(name: str, checkpoint: Checkpoint, text: TextSetup) -> type[ChatFormat]:
    specialist = lookup.find(checkpoint.family, _evidence(name, checkpoint, lambda: text))
    return specialist.chat if specialist else checkpoint.family.chat


def judge_of(name: str, checkpoint: Checkpoint, text: TextSetup) -> Judge | None:
    evidence = _evidence(name, checkpoint, lambda: text)
    specialist = lookup.find(checkpoint.family, evidence)
    return specialist.judge(evidence) if specialist and specialist.judge else None


def capabilities_of(name: str, checkpoint: Checkpoint, text: TextSetup | None = None) -> Capabilities:
    """Without `text`, it is read if it must be. A fault in it is for `load` to report."""
    load_text = cache(lambda: text or checkpoint.load_text())
    with contextlib.suppress(GemmuleError):
        return lookup.capabilities(checkpoint.family, _evidence(name, checkpoint, load_text), checkpoint.capabilities)
    return checkpoint.capabilities


def _evidence(name: str, checkpoint: Checkpoint, text: Callable[[], TextSetup]) -> Evidence:
    folder = checkpoint.path if checkpoint.format == "hf" else None
    return Evidence(name, folder, lambda: text().template, lambda: text().tokenizer)
