"""The chat format of a model whose files bring no template."""

from gemmule.errors import PromptError
from gemmule.tokenizer.base import Tokenizer

# A system message that a template leaves out is put before the first user turn.
GEMMA = (
    "{{ bos_token }}{% for turn in messages if turn.role != 'system' %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}<start_of_turn>model{{ '\\n' }}"
)
LLAMA3 = (
    "{{ bos_token }}{% for turn in messages %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content | trim }}<|eot_id|>"
    "{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}"
)
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)
LLAMA2 = (
    "{% for turn in messages if turn.role != 'system' %}"
    "{% if turn.role == 'user' %}{{ bos_token }}[INST] {{ turn.content | trim }} [/INST]"
    "{% else %}{{ ' ' + turn.content | trim }} {{ eos_token }}{% endif %}"
    "{% endfor %}"
)


def family_template(family: str, tokenizer: Tokenizer, model: str) -> str:
    if family == "llama":  # an architecture that many chat formats share: the vocabulary tells which
        by_marker = {"<|start_header_id|>": LLAMA3, "<|im_start|>": CHATML}
        return next((form for marker, form in by_marker.items() if tokenizer.token_id(marker) is not None), LLAMA2)
    for marker in ("<start_of_turn>", "<end_of_turn>"):
        if tokenizer.token_id(marker) is None:
            raise PromptError(
                f"{model} has no chat template, and its tokenizer lacks {marker}, which Gemma's format needs. "
                "Send a raw prompt (--raw, or generate() in Python)."
            )
    return GEMMA
