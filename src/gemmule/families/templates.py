"""The chat format of a model whose files bring no template."""

from gemmule.core.errors import PromptError
from gemmule.tokenizer.base import Tokenizer

# They are written into converted models too, so they must be whole without gemmule's reshaping of a chat.
_TEXT = (
    "{% macro text(turn) %}{% if turn.content is string %}{{ turn.content | trim }}{% else %}"
    "{% for part in turn.content %}{{ part.text | trim if part.type == 'text' else IMAGE }}{% endfor %}"
    "{% endif %}{% endmacro %}"
)


def _with_system_in_first_turn(turn: str) -> str:
    return (
        "{% set held = namespace(system='') %}{% for turn in messages %}"
        "{% if turn.role == 'system' %}{% set held.system = held.system + text(turn) + '\\n\\n' %}"
        f"{{% else %}}{turn}{{% endif %}}"
        "{% if turn.role == 'user' %}{% set held.system = '' %}{% endif %}{% endfor %}"
    )


_GEMMA_TEXT, _LLAMA_TEXT = (_TEXT.replace("IMAGE", marker) for marker in ("'<start_of_image>'", "'<image>'"))
GEMMA = (
    _GEMMA_TEXT
    + "{{ bos_token }}"
    + _with_system_in_first_turn(
        "<start_of_turn>{{ 'model\\n' if turn.role == 'assistant' else 'user\\n' + held.system }}"
        "{{ text(turn) }}<end_of_turn>{{ '\\n' }}"
    )
    + "{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)
GEMMA4 = _TEXT.replace("IMAGE", "'<|image|>'") + (
    "{{ bos_token }}{% set system = messages[0].role == 'system' %}{% if system or enable_thinking %}"
    "<|turn>system\n{{ '<|think|>\\n' if enable_thinking }}{{ text(messages[0]) if system }}<turn|>\n{% endif %}"
    "{% for turn in messages[1 if system else 0 :] %}"
    "<|turn>{{ 'model' if turn.role == 'assistant' else turn.role }}\n{{ text(turn) }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model{{ '\\n' }}{% endif %}"
)
LLAMA3 = _LLAMA_TEXT + (
    "{{ bos_token }}{% for turn in messages %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ text(turn) }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}{% endif %}"
)
CHATML = _LLAMA_TEXT + (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ text(turn) }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
LLAMA2 = _LLAMA_TEXT + _with_system_in_first_turn(
    "{% if turn.role == 'user' %}{{ bos_token }}[INST] {{ held.system + text(turn) }} [/INST]"
    "{% else %}{{ ' ' + text(turn) }} {{ eos_token }}{% endif %}"
)


def family_template(family: str, tokenizer: Tokenizer, model: str) -> str:
    if family == "llama":  # an architecture that many chat formats share: the vocabulary tells which
        by_marker = {"<|start_header_id|>": LLAMA3, "<|im_start|>": CHATML}
        return next((form for marker, form in by_marker.items() if tokenizer.token_id(marker) is not None), LLAMA2)
    for marker in ("<|turn>", "<turn|>") if family == "gemma4" else ("<start_of_turn>", "<end_of_turn>"):
        if tokenizer.token_id(marker) is None:
            raise PromptError(
                f"{model} has no chat template, and its tokenizer lacks {marker}, which Gemma's format needs. "
                "Send a raw prompt (--raw, or generate() in Python)."
            )
    return GEMMA4 if family == "gemma4" else GEMMA
