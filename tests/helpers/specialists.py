"""Tiny random models, dressed as the specialists by their vocabularies and templates."""

import json

import transformers

from helpers import FIXTURE, copy_of

FUNCTION_PIECES = [
    f"<{edge}_function_{part}>" for part in ("declaration", "call", "response") for edge in ("start", "end")
]
FUNCTION_PIECES.append("<escape>")
CODE_PIECES = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_separator|>"]
# In the manner of TranslateGemma's: a table of languages, and one part in each message.
TRANSLATING = (
    "{% set names = {'en': 'English', 'pt': 'Portuguese', 'pt-BR': 'Portuguese'} %}{{ bos_token }}"
    "{% for m in messages %}{% if m.role == 'assistant' %}<start_of_turn>model\n{{ m.content | trim }}{% else %}"
    "{% if m.role != 'user' or m.content | length != 1 %}{{ raise_exception('one part, please') }}{% endif %}"
    "{% set part = m.content[0] %}{% set into = part.target_lang_code | replace('_', '-') %}"
    "<start_of_turn>user\n{{ names[part.source_lang_code] + ' to ' + names[into] }} ({{ into }}):\n\n\n"
    "{{ part.text | trim if part.type == 'text' else '<start_of_image>' }}{% endif %}<end_of_turn>\n{% endfor %}"
    "<start_of_turn>model{{ '\\n' }}"
)


def with_pieces(source, folder, pieces, template=None):
    """Adds ordinary tokens, as the published vocabularies have them, to both of the tokenizer's files."""
    tokenizer = transformers.GemmaTokenizer.from_pretrained(FIXTURE)
    tokenizer.add_tokens(pieces)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(copy_of(source, folder))
    (folder / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab()))
    return folder


def with_template(source, folder, template):
    (copy_of(source, folder) / "chat_template.jinja").write_text(template)
    return folder


def prompt_of(model, messages, **options):
    return model.detokenize(model.tokenize_chat(messages, **options), control_tokens=True)


def user(content):
    return {"role": "user", "content": content}


def to_translate(text, source="en", target="pt"):
    return [user([{"type": "text", "text": text, "source_lang_code": source, "target_lang_code": target}])]
