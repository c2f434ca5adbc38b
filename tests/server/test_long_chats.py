"""A chat that outgrows the context, as each API's clients expect it."""

import re

import anthropic
import openai
import pytest
from helpers.server import HI

RULE = {"role": "system", "content": "The rule."}
TURNS = [{"role": role, "content": f"{turn}: " + "long " * 60} for turn in range(12) for role in ("user", "assistant")]
LONG = [RULE, *TURNS, *HI]
ONCE = {"stream": False, "options": {"num_predict": 1}}


@pytest.mark.parametrize(
    ("path", "body", "refusing"),
    [
        ("/api/chat", {"messages": LONG, **ONCE}, {"truncate": False}),
        ("/v1/responses", {"input": LONG, "max_output_tokens": 1, "truncation": "auto"}, {"truncation": None}),
        ("/v1/chat/completions", {"messages": LONG, "max_tokens": 1, "truncation": "auto"}, {"truncation": None}),
    ],
)
def test_the_oldest_turns_leave_and_a_header_and_the_log_say_so(server, tiny_model, path, body, refusing):
    response = server.http.post(path, json=body)
    dropped = int(response.headers["x-gemmule-dropped-messages"])
    counted = re.search(r'"(?:prompt_eval_count|input_tokens|prompt_tokens)":(\d+)', response.text)[1]
    assert int(counted) == len(tiny_model.tokenize_chat([RULE, *LONG[1 + dropped :]])) and dropped < len(TURNS)
    assert f"dropped the oldest {dropped} of its 26 messages" in server.log
    assert server.http.post(path, json=body | {"stream": True}).headers["x-gemmule-dropped-messages"] == str(dropped)
    assert server.http.post(path, json=body | refusing).status_code == 400


def test_a_chat_that_fits_has_no_header(server):
    assert "x-gemmule-dropped-messages" not in server.http.post("/api/chat", json={"messages": HI, **ONCE}).headers


def test_ollamas_context_is_shortened_at_a_turn(server, tiny_model):
    context = tiny_model.tokenize_chat(TURNS)
    body = {"prompt": "hi", "context": context, **ONCE}
    response = server.http.post("/api/generate", json=body)
    dropped = int(response.headers["x-gemmule-dropped-tokens"])
    assert response.json()["context"][:-1] == [2, *context[1 + dropped :], *tiny_model.tokenize_chat("hi")[1:]]
    assert context[1 + dropped] == context[1]
    assert server.http.post("/api/generate", json=body | {"truncate": False}).status_code == 400


def test_a_refusal_has_the_words_that_clients_look_for(server, tiny_model):
    count = len(tiny_model.tokenize_chat(LONG))
    with pytest.raises(
        openai.BadRequestError, match=f"This model's maximum context length is 2048 .* {count}"
    ) as error:
        server.openai.chat.completions.create(model="tiny", messages=LONG)
    assert error.value.code == "context_length_exceeded"
    options = {"model": "tiny", "system": RULE["content"], "messages": LONG[1:]}
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 2048 maximum"):
        server.anthropic.messages.create(max_tokens=1, **options)
    assert server.anthropic.messages.count_tokens(**options).input_tokens == count
