import json

import pytest
import tokenizers
import transformers
from helpers import HARD_TEXTS, scripted
from helpers.ggufs import write_gguf
from helpers.tokenizers import train_sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import gemmule
from gemmule.tokenizer.huggingface import from_json

STYLES = ["gemma-model", "gemma-json", "gemma-gguf", "llama2-model", "llama2-gguf", "llama3-json", "llama3-gguf"]
FRAGMENTS = st.sampled_from([" ", "  ", "\n", "\t", "the", "island", "<td>", "<", "123", "é", "🫠", "語"])
TEXTS = st.lists(FRAGMENTS | st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=4)).map("".join)


@pytest.mark.parametrize("style", STYLES)
def test_hard_texts_match_the_reference_and_round_trip(styles, style):
    model, reference = styles[style]
    for text in HARD_TEXTS:
        assert model.tokenize(text) == reference(text)
        assert model.detokenize(model.tokenize(text)) == text


@given(st.sampled_from(STYLES), TEXTS)
def test_any_text_matches_the_reference_and_round_trips(styles, style, text):
    model, reference = styles[style]
    assert model.tokenize(text) == reference(text)
    assert model.detokenize(model.tokenize(text)) == text


@pytest.mark.parametrize("style", STYLES[:3])
def test_raw_prompts_have_one_bos_and_real_control_tokens(styles, style):
    model, _ = styles[style]
    assert model.tokenize("") == [2]
    for text in ("<start_of_turn>\n<eos>", "<bos><start_of_turn>\n<eos>", "<bos><bos><start_of_turn>\n<eos>"):
        assert model.tokenize(text) == [2, 4, 7, 1]
    assert model.detokenize([2, 4, 7, 1], control_tokens=True) == "<bos><start_of_turn>\n<eos>"


def test_a_gguf_with_duplicate_tokens_and_a_wrong_bos_flag(tiny, tmp_path):
    def edit(writer, _):
        tokens = writer.kv_data[0]["tokenizer.ggml.tokens"].value
        tokens[-1] = tokens[-2] = "q"
        writer.add_add_bos_token(False)

    model = gemmule.load(write_gguf(tmp_path / "m.gguf", tiny("gemma").reference, edit=edit))
    assert model.tokenize("\n") == [2, 6]
    assert model.detokenize([510, 511]) == "qq"


@given(
    st.sampled_from(["gemma-gguf", "llama3-json"]), TEXTS, st.lists(TEXTS.filter(bool).map(lambda s: s[:3]), max_size=2)
)
def test_streams_give_whole_characters_and_never_a_stop(styles, style, text, stops):
    model, _ = styles[style]
    tokens = model.tokenize(text)[1:][:40]
    pieces = list(model.stream([9], stop=stops, **scripted(model, tokens)))
    completion = pieces[-1].completion
    assert "".join(piece.text for piece in pieces) == completion.text
    assert [token for piece in pieces for token in piece.tokens] == completion.tokens
    assert "\ufffd" in text or "\ufffd" not in "".join(piece.text for piece in pieces[:-1])

    prefixes = [model.detokenize(tokens[:count]) for count in range(len(tokens) + 1)]
    stopped = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), None)
    if stopped is None:
        assert (completion.text, completion.finish_reason) == (prefixes[-1], "length")
    else:
        cut = min(stopped.index(stop) for stop in stops if stop in stopped)
        assert (completion.text, completion.finish_reason) == (stopped[:cut], "stop")


def test_a_continuation_keeps_its_leading_space_and_a_reply_drops_it(styles):
    model, _ = styles["llama2-model"]
    words = model.tokenize("the island")[1:]
    assert model.generate("to", **scripted(model, words)).text == " the island"
    assert model.chat("to", **scripted(model, words)).text == "the island"


def test_text_that_is_not_unicode_is_refused(model):
    with pytest.raises(gemmule.PromptError, match="character 1 is a lone surrogate"):
        model.generate("a\udcff")


def test_a_long_run_of_spaces_is_cut_as_sentencepiece_cuts_it(tmp_path):
    """The tokenizer.json of Gemma 1 and 2 merges the shortest runs first."""
    trained = train_sentencepiece(tmp_path / "tokenizer.model", gemma=True)
    content = json.loads(transformers.GemmaTokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str())
    runs = [["▁" * left, "▁" * (size - left)] for size in (2, 3, 4) for left in range(1, size)]
    content["model"]["merges"] = runs + [pair for pair in content["model"]["merges"] if pair not in runs]
    for added in content["added_tokens"]:
        added["normalized"] = False
    texts = [f"the{' ' * count}keeper" for count in range(1, 20)]
    published = tokenizers.Tokenizer.from_str(json.dumps(content))
    assert [published.encode(text, add_special_tokens=False).ids for text in texts] != trained.encode(texts)
    ours = from_json(json.dumps(content).encode())
    for tokenizer in (ours, from_json(ours.state()[1])):
        assert list(map(tokenizer.encode, texts)) == trained.encode(texts)
