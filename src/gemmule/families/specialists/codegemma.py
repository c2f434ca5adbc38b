"""CodeGemma: Gemma 1, with four spare tokens renamed for filling in the middle of a file."""

from collections.abc import Sequence

from gemmule.families.gemma import GEMMA, GemmaChat
from gemmule.families.specialists.specialist import Specialist

PREFIX = "<|fim_prefix|>"
SUFFIX = "<|fim_suffix|>"
MIDDLE = "<|fim_middle|>"
SEPARATOR = "<|file_separator|>"


class CodeFormat(GemmaChat):
    end_pieces = (PREFIX, SUFFIX, MIDDLE, SEPARATOR)  # it may end the middle with any of them

    def infill(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]]) -> list[int]:
        """Other files come first, each under its path, as it saw repositories in training."""
        escaper = self.escaper()
        others = "".join(escaper.hide(f"{path}\n{text}" if path else text) + SEPARATOR for path, text in files)
        text = f"{others}{PREFIX}{escaper.hide(prefix)}{SUFFIX}{escaper.hide(suffix)}{MIDDLE}"
        return self.with_one_bos(escaper.encode(text))


# llama.cpp writes the ids of these tokens into every Gemma 1 file, so only their text tells.
CODEGEMMA = Specialist(
    decoder=GEMMA,
    recognises=lambda evidence: evidence.has_pieces(PREFIX, SUFFIX, MIDDLE),
    chat=CodeFormat,
    gains=frozenset({"insert"}),
)
