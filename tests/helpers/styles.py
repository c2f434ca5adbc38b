"""Tiny models with each style of tokenizer, in each container."""

import json

import transformers

import gemmule
from helpers import copy_of
from helpers.ggufs import add_vocabulary, write_gguf
from helpers.tokenizers import add_merges_vocabulary, train_llama3, train_sentencepiece


def load_styles(tiny, tmp_path_factory):
    """By style and container: a model, and the encoding function of the library that trained its tokenizer."""
    found = {}
    for style, family in (("gemma", "gemma"), ("llama2", "llama"), ("llama3", "llama")):
        root = tmp_path_factory.mktemp(style)
        folder = copy_of(tiny(family).folder, root / "own", bos_token_id=..., eos_token_id=...)
        (folder / "generation_config.json").unlink()
        if style == "llama3":
            inner = train_llama3(folder / "tokenizer.json")
            (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<|begin_of_text|>"}))
            sources = {"json": folder}

            def encode(text, inner=inner):
                return inner.encode(text).ids

            def vocabulary(writer, inner=inner):
                add_merges_vocabulary(writer, inner, "llama-bpe")
        else:
            inner = train_sentencepiece(folder / "tokenizer.model", gemma=style == "gemma")
            sources = {"model": folder}
            if style == "gemma":
                sources["json"] = copy_of(folder, root / "converted")
                transformers.GemmaTokenizer.from_pretrained(folder).save_pretrained(sources["json"])

            def encode(text, inner=inner):
                return inner.encode(text, add_bos=True)

            def vocabulary(writer, folder=folder, style=style):
                add_vocabulary(writer, folder / "tokenizer.model", leading_space=style == "llama2")

        sources["gguf"] = write_gguf(root / "m.gguf", tiny(family).reference, vocabulary=vocabulary)
        found |= {f"{style}-{kind}": (gemmule.load(path, tuned=True), encode) for kind, path in sources.items()}
    return found
