"""The specialists, and variables for the template, on every API."""

import json

import jsonschema
import ollama
import openai
import pytest
from helpers import FIXTURE
from helpers.server import HI, SCHEMA, WEATHER, Server, data_url
from helpers.specialists import (
    CODE_PIECES,
    FUNCTION_PIECES,
    TRANSLATING,
    to_translate,
    user,
    with_pieces,
    with_template,
)
from helpers.vision import picture

import gemmule

pytestmark = pytest.mark.xdist_group("specialists")
CODES = {"source_lang_code": "en", "target_lang_code": "pt"}


@pytest.fixture(scope="module")
def root(tiny, vision, tmp_path_factory):
    root = tmp_path_factory.mktemp("specialists")
    with_template(FIXTURE, root / "reader", "{{ audience | default('all') }}: {{ messages[0].content }}")
    with_pieces(tiny("gemma").folder, root / "coder", CODE_PIECES)
    with_pieces(tiny("gemma3-plain").folder, root / "caller", FUNCTION_PIECES)
    with_template(vision("gemma3").folder, root / "translator", TRANSLATING)
    return root


@pytest.fixture(scope="module")
def served(root):
    with Server(*(root / name for name in ("reader", "coder", "caller", "translator")), "--threads", 1) as running:
        yield running


def test_variables_reach_the_template(served):
    more = {"chat_template_kwargs": {"audience": "small children"}}
    prompt = served.http.post("/apply-template", json={"messages": HI, **more}).json()["prompt"]
    assert prompt == "<bos>small children: hi"
    once = {"stream": False, "options": {"num_predict": 1}, **more}
    counts = {
        served.openai.chat.completions.create(
            model="reader", messages=HI, max_tokens=1, extra_body=more
        ).usage.prompt_tokens,
        served.openai.responses.create(
            model="reader", input="hi", max_output_tokens=1, extra_body=more
        ).usage.input_tokens,
        served.http.post("/api/chat", json={"messages": HI, **once}).json()["prompt_eval_count"],
        served.http.post("/api/generate", json={"prompt": "hi", **once}).json()["prompt_eval_count"],
    }
    assert counts == {len(served.http.post("/tokenize", json={"content": prompt}).json()["tokens"])}


def test_suffix(root, served):
    expected = gemmule.load(root / "coder").generate("a =", suffix="\nb", max_tokens=6, temperature=0)
    answer = served.openai.completions.create(model="coder", prompt="a =", suffix="\nb", max_tokens=6, temperature=0)
    assert (answer.choices[0].text, answer.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)
    parts = list(
        served.ollama.generate("coder", "a =", "\nb", options={"num_predict": 6, "temperature": 0}, stream=True)
    )
    assert "".join(part.response for part in parts) == expected.text
    assert parts[-1].prompt_eval_count == expected.prompt_tokens

    assert "insert" in served.ollama.show("coder").capabilities
    assert "insert" in served.openai.models.retrieve("coder").capabilities
    assert "insert" not in served.ollama.show("reader").capabilities
    with pytest.raises(ollama.ResponseError, match="reader cannot fill in the middle") as refusal:
        served.ollama.generate("reader", "a", "b")
    assert refusal.value.status_code == 400


def test_infill(root, served):
    options = {"suffix": "", "files": {"a.py": "x = 1"}, "max_tokens": 6, "temperature": 0}
    expected = gemmule.load(root / "coder").generate("def f", **options)
    body = {"input_prefix": "def", "prompt": " f", "input_suffix": "", "n_predict": 6, "temperature": 0}
    body["input_extra"] = [{"filename": "a.py", "text": "x = 1"}]
    whole = served.http.post("/infill", json=body).json()
    assert (whole["content"], whole["tokens"], whole["stop_type"]) == (expected.text, expected.tokens, "limit")
    assert whole["tokens_evaluated"] == expected.prompt_tokens

    lines = served.http.post("/infill", json=body | {"stream": True}).text.split("\n\n")[:-1]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert "".join(event["content"] for event in events) == expected.text
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    for change, cause in (({"input_suffix": None}, "input_suffix is required"), ({"model": "reader"}, "cannot fill")):
        refusal = served.http.post("/infill", json=body | change)
        assert refusal.status_code == 400 and cause in refusal.text


def test_infill_as_llama_vim_asks(served):
    body = {"input_prefix": "a", "input_suffix": "", "grammar": r'root ::= "a\n  b\n\t c\n d\n  e"', "n_cmpl": 1}
    body |= {"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "cache_prompt": True}
    body |= {"response_fields": ["content", "stop_type", "timings/cache_n"]}
    for limits, text, reason in [
        ({"n_indent": 1, "t_max_predict_ms": 1e9}, "a\n  b\n\t c\n d\n  e", "eos"),
        ({"n_indent": 2}, "a\n  b\n\t c\n ", "limit"),
        ({"t_max_predict_ms": 1e-9}, "a\n", "limit"),
    ]:
        response = served.http.post("/infill", json=body | limits)
        assert response.json() == {"content": text, "stop_type": reason, "timings/cache_n": 0}
        assert response.headers["x-gemmule-left-out"] == "samplers.infill"
    assert "n_probs" in served.http.post("/infill", json=body | {"n_probs": 3}).json()["error"]["message"]


def test_functiongemmas_calls_are_streamed(served):
    options = {"model": "caller", "messages": HI, "tools": [WEATHER], "tool_choice": "required", "stream": True}
    deltas = [chunk.choices[0].delta for chunk in served.openai.chat.completions.create(**options)]
    (call,) = [call for delta in deltas for call in delta.tool_calls or ()]
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    assert not any(delta.content for delta in deltas)


def test_language_codes(served):
    def prompt(messages):
        return served.http.post("/apply-template", json={"model": "translator", "messages": messages}).json()["prompt"]

    text = prompt(to_translate("Hi"))
    assert text == "<bos><start_of_turn>user\nEnglish to Portuguese (pt):\n\n\nHi<end_of_turn>\n<start_of_turn>model\n"
    seen = prompt([user([{"type": "image_url", "image_url": {"url": data_url(picture())}, **CODES}])])
    assert "English to Portuguese (pt):\n\n\n\n\n<start_of_image>" in seen

    asked = [user([{"type": "input_text", "text": "Hi", **CODES}])]
    body = {"model": "translator", "messages": [user("Hi") | CODES], "stream": False, "options": {"num_predict": 1}}
    counts = {
        served.openai.responses.create(model="translator", input=asked, max_output_tokens=1).usage.input_tokens,
        served.http.post("/api/chat", json=body).json()["prompt_eval_count"],
    }
    assert counts == {
        len(served.http.post("/tokenize", json={"model": "translator", "content": text}).json()["tokens"])
    }
    with pytest.raises(openai.BadRequestError, match="needs source_lang_code"):
        served.openai.chat.completions.create(model="translator", messages=HI)
