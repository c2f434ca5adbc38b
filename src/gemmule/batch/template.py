"""`--prompt`, which may name columns."""

import json
import re

from gemmule.batch.text_tables import Cells, column_name
from gemmule.core.errors import PromptError

# Quotes, colons and commas mark JSON, which prompts often hold as an example.
_COLUMN = r"""\{(\s*[^{}"':,\s][^{}"':,\n]*)\}"""


class Template:
    def __init__(self, text: str) -> None:
        self._text = text
        # Nested JSON ends in }} too, so that is an escape only where {{ is used.
        self._pattern = re.compile(rf"\{{\{{|\}}\}}|{_COLUMN}" if "{{" in text else _COLUMN)
        self.columns = list(dict.fromkeys(column_name(name) for name in self._pattern.findall(text) if name))

    def fill(self, cells: Cells) -> str:
        """In one pass, so that braces in a cell stay text."""
        return self._pattern.sub(lambda match: _text(cells, match[1]) if match[1] else match[0][0], self._text)


def _text(cells: Cells, column: str) -> str:
    value = cells.get(column_name(column))
    if value is None:
        raise PromptError(f"It has no value for {column!r}.")
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)
