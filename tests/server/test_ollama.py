"""Through the official client, and by the letter where Ollama's command line is strict."""

import json
import re

import jsonschema
import ollama
import pytest
from helpers.server import HI, SCHEMA, WEATHER, encoded
from helpers.vision import picture

SEEDED = {"temperature": 1.5, "seed": 3}
OPTIONS = {**SEEDED, "num_predict": 16}


def test_what_clients_ask_first(server):
    assert server.http.head("/").status_code == 200 and server.http.get("/").text == "Ollama is running"
    assert re.fullmatch(r"\d+(\.\d+)+", server.http.get("/api/version").json()["version"])
    listed = server.ollama.list().models
    assert [each.model for each in listed][:4] == ["Tiny:latest", "endless:latest", "seeing:4b", "org/pali:latest"]
    assert len({each.digest for each in listed}) == len(listed)
    for each in server.http.get("/api/tags").json()["models"]:
        assert re.fullmatch("[0-9a-f]{64}", each["digest"]) and each["modified_at"].endswith("Z")
        assert type(each["size"]) is int and each["name"] == each["model"]
    shown = server.ollama.show("seeing:4b")
    assert shown.capabilities == ["completion", "vision", "tools"] and shown.modelinfo["gemma3.block_count"] == 7
    assert server.http.post("/api/show", json={"model": "", "name": "org/pali"}).json()["capabilities"] == [
        "completion",
        "vision",
    ]
    with pytest.raises(ollama.ResponseError) as missing:
        server.ollama.show("seeing")
    assert missing.value.status_code == 404


def test_chat(server, tiny_model):
    expected = tiny_model.chat(HI, max_tokens=16, repetition_penalty=1.3, **SEEDED)
    options = {"model": "TINY:latest", "messages": HI, "options": OPTIONS | {"repeat_penalty": 1.3}, "think": False}
    whole = server.ollama.chat(**options, logprobs=True, top_logprobs=2)
    assert (whole.model, whole.message.content, whole.done_reason) == (
        "TINY:latest",
        expected.text,
        expected.finish_reason,
    )
    assert (whole.prompt_eval_count, whole.eval_count) == (expected.prompt_tokens, len(expected.tokens))
    assert {len(entry.top_logprobs) for entry in whole.logprobs} == {2}

    streamed = server.http.post("/api/chat", json=options)
    *lines, last = map(json.loads, streamed.text.splitlines())
    assert streamed.headers["content-type"] == "application/x-ndjson" and not any(line["done"] for line in lines)
    assert "".join(line["message"]["content"] for line in lines) == expected.text
    assert last["done"] and last["message"] == {"role": "assistant", "content": ""}
    assert all(type(last[f"{name}_duration"]) is int for name in ("total", "load", "prompt_eval", "eval"))


def test_generate(server, tiny_model):
    raw = server.ollama.generate("tiny", "hi", raw=True, options=OPTIONS)
    assert (raw.response, raw.context) == (tiny_model.generate("hi", max_tokens=16, **SEEDED).text, None)
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    expected = tiny_model.chat(messages, max_tokens=16, **SEEDED)
    *lines, last = server.ollama.generate("tiny", "hi", system="Be brief.", options=OPTIONS, stream=True)
    assert "".join(line.response for line in lines) == expected.text
    assert last.context == tiny_model.tokenize_chat(messages) + expected.tokens

    more = server.ollama.generate("tiny", "And?", context=last.context, options=OPTIONS)
    ids = [*last.context, *tiny_model.tokenize_chat("And?")[1:]]
    assert more.context == ids + tiny_model.generate(ids, max_tokens=16, **SEEDED).tokens


def test_the_special_values_of_options(server):
    def answer(**options):
        return server.ollama.generate("tiny", "hi", options={"temperature": 3, "num_predict": 20, **options})

    assert answer(num_predict=0).eval_count == 0 and answer(seed=-1).context != answer(seed=-1).context
    assert answer(num_predict=-1, seed=1, stop=["e", "a"]).done_reason == "stop"


def test_images(server, paligemma):
    expected = paligemma.generate("ocr", images=[picture()], max_tokens=16, **SEEDED).text
    assert server.ollama.generate("org/pali", "ocr", images=[encoded(picture())], options=OPTIONS).response == expected
    messages = [
        {"role": "user", "images": [encoded(picture())]},
        {"role": "assistant", "content": "?"},
        {"role": "user", "content": "ocr"},
    ]
    assert server.ollama.chat("org/pali", messages, options=OPTIONS).message.content == expected
    first = server.ollama.generate("seeing:4b", "a", images=[encoded(picture())], options=OPTIONS)
    assert server.ollama.generate(
        "seeing:4b", "b", images=[encoded(picture())], context=first.context, options=OPTIONS
    ).done


def test_format(server):
    jsonschema.validate(json.loads(server.ollama.chat("tiny", HI, format=SCHEMA).message.content), SCHEMA)
    assert server.ollama.generate("tiny", "hi", format="json", options={"num_predict": 2}).response[0] == "{"


def test_tool_calls_come_whole_with_objects_for_arguments(server):
    """Ollama has no tool_choice. With a format that is hard to begin, a random model soon tries a call instead."""
    options = {"tools": [WEATHER], "format": {"const": "x"}, "stream": True}
    for seed in range(60):
        *lines, last = server.ollama.chat(
            "tiny", HI, options={"seed": seed, "temperature": 9, "num_predict": 150}, **options
        )
        if calls := [call for line in lines for call in line.message.tool_calls or ()]:
            break
    assert calls[0].function.name == "weather" and last.done_reason in ("stop", "length")
    arguments = calls[0].function.arguments  # the client sends no minimum or maximum
    assert arguments["city"] in ("Oslo", "Kraków") and type(arguments["days"]) is int
    history = [
        *HI,
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_name": "weather", "content": "Rain."},
    ]
    assert server.ollama.chat("tiny", history, tools=[WEATHER], options=OPTIONS).done


def test_load_and_unload(server):
    def is_loaded():
        return "seeing:4b" in [each.model for each in server.ollama.ps().models]

    assert server.ollama.generate("seeing:4b").done_reason == "load" and is_loaded()
    assert server.ollama.generate("seeing:4b", keep_alive="0s").done_reason == "unload" and not is_loaded()
    assert server.ollama.chat("seeing:4b", [], keep_alive="1h30m").done_reason == "load" and is_loaded()
    assert server.ollama.chat("seeing:4b", keep_alive=0).done_reason == "unload" and not is_loaded()


def test_what_we_lack_is_a_501(server):
    for call in (
        lambda: server.ollama.embed("tiny", "a"),
        lambda: server.ollama.pull("x"),
        lambda: server.ollama.delete("tiny"),
    ):
        with pytest.raises(ollama.ResponseError, match="not implemented: gemmule") as refused:
            call()
        assert refused.value.status_code == 501
    assert server.http.post("/v1/embeddings", json={}).status_code == 501
