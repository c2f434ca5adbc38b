"""Pieces of the chat templates for models whose files bring none.

They are written into converted models too, so they must be whole without gemmule's reshaping of a chat.
"""

from gemmule.core.errors import PromptError
from gemmule.tokenizer.base import Tokenizer


def text_macro(image_marker: str, **other_markers: str) -> str:
    """Defines `text(turn)`. The other markers go by the type of their parts."""
    others = "".join(f"'{marker}' if part.type == '{kind}' else " for kind, marker in other_markers.items())
    return (
        "{% macro text(turn) %}{% if turn.content is string %}{{ turn.content | trim }}{% else %}"
        "{% for part in turn.content %}{{ part.text | trim if part.type == 'text' else 'IMAGE' }}{% endfor %}"
        "{% endif %}{% endmacro %}"
    ).replace("'IMAGE'", f"{others}'{image_marker}'")


def with_system_in_first_turn(turn: str) -> str:
    """The loop over the messages. `turn` writes one, and finds the system prompt in `held.system`."""
    return (
        "{% set held = namespace(system='') %}{% for turn in messages %}"
        "{% if turn.role == 'system' %}{% set held.system = held.system + text(turn) + '\\n\\n' %}"
        f"{{% else %}}{turn}{{% endif %}}"
        "{% if turn.role == 'user' %}{% set held.system = '' %}{% endif %}{% endfor %}"
    )


def require_markers(markers: tuple[str, ...], tokenizer: Tokenizer, model: str) -> None:
    for marker in markers:
        if tokenizer.token_id(marker) is None:
            raise PromptError(
                f"{model} has no chat template, and its tokenizer lacks {marker}, which Gemma's format needs. "
                "Send a raw prompt (--raw, or generate() in Python)."
            )
