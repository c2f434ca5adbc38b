"""Small tokenizers in the styles of Gemma, Llama 2 and Llama 3, trained by their own libraries."""

import io
import json

import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from helpers import DATA

LINES = (DATA / "prose.txt").read_text().split(". ")
LLAMA3_SPECIALS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def train_sentencepiece(path, gemma):
    """Like Gemma's own, it types the turn markers, tags and runs of white space as user-defined pieces."""
    runs = [unit * count for unit in ("\n", "\t", "▁") for count in (2, 3, 4)]
    options = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    options["user_defined_symbols"] = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "\n", "<td>", *runs]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        add_dummy_prefix=not gemma,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **(options if gemma else {}),
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def train_llama3(path):
    inner = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    inner.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=LLAMA3_SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([*LINES, "1234567890    \n\n" * 50], trainer)
    inner.add_tokens(["<tool_call>"])
    inner.post_processor = processors.TemplateProcessing("<|begin_of_text|> $A", None, [("<|begin_of_text|>", 0)])
    inner.enable_truncation(8)
    inner.save(str(path))
    inner.no_truncation()
    return inner


def add_merges_vocabulary(writer, inner, splitter):
    added = inner.get_added_tokens_decoder()
    count = inner.get_vocab_size()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([inner.id_to_token(token) for token in range(count)])
    writer.add_token_types([1 if token not in added else 3 if added[token].special else 4 for token in range(count)])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(inner.to_str())["model"]["merges"]])
    writer.add_bos_token_id(0)
