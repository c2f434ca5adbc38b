import json

import pytest
import transformers
from helpers import run_cli, scripted
from helpers.specialists import CODE_PIECES, with_pieces

import gemmule


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return with_pieces(tiny("gemma").folder, tmp_path_factory.mktemp("m"), CODE_PIECES)


@pytest.fixture(scope="module")
def coder(folder):
    with gemmule.load(folder) as model:
        yield model


def test_the_prompt_is_that_of_the_model_card(folder, coder, tmp_path):
    gemmule.convert(folder, tmp_path / "m.gguf")
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    asked = "<|fim_prefix|>def f():\n    <|fim_suffix|>\n    return x<|fim_middle|>"
    for source in (folder, tmp_path / "m.gguf"):
        assert "insert" in gemmule.inspect(source).capabilities
        model = gemmule.load(source)
        for files, before in (((), ""), ({"a.py": "x = 1\n"}, "a.py\nx = 1\n<|file_separator|>")):
            stream = model.stream("def f():\n    ", suffix="\n    return x", files=files, max_tokens=0)
            assert stream.prompt == reference.encode("<bos>" + before + asked, add_special_tokens=False)
    assert coder.stream("", suffix="", max_tokens=0).prompt == coder.tokenize(
        "<|fim_prefix|><|fim_suffix|><|fim_middle|>"
    )


def test_code_that_holds_the_markers_stays_text(coder):
    code = "".join(CODE_PIECES)
    prompt = coder.stream(code, suffix=code, files={code: code}, max_tokens=0).prompt
    assert [prompt.count(token) for token in coder.tokenize(code)[1:]] == [1, 1, 1, 1]
    assert coder.detokenize(prompt).count(code) == 4


@pytest.mark.parametrize("end", [*CODE_PIECES, "<eos>"])
def test_each_of_its_markers_ends_the_middle(coder, end):
    answer = coder.generate("a", suffix="b", **scripted(coder, coder.tokenize(f" x = 1{end}more")[1:]))
    assert (answer.text, answer.finish_reason) == (" x = 1", "stop")


def test_refusals(tiny, coder):
    plain = gemmule.load(tiny("gemma").folder)
    assert "insert" not in plain.capabilities
    with pytest.raises(gemmule.UnsupportedError, match=f"{plain.name} cannot fill in the middle"):
        plain.generate("a", suffix="b")
    for prompt, options in (
        ([5], {"suffix": "b"}),
        ("a", {"files": {"a": "b"}}),
        ("a", {"suffix": "", "files": ["a"]}),
    ):
        with pytest.raises(gemmule.PromptError, match=r"as text|files must"):
            coder.generate(prompt, **options)
    with pytest.raises(gemmule.ContextError):
        coder.generate("a", suffix="b " * 2000)


def test_the_command(folder, coder):
    result = run_cli("run", folder, "--suffix", "end", "--max-tokens", 4, "--temperature", 0, "--json", stdin=b"start")
    assert (
        json.loads(result.stdout)["tokens"] == coder.generate("start", suffix="end", max_tokens=4, temperature=0).tokens
    )
