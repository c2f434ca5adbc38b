"""Thoughts and the image budget, on every API."""

import ollama
import openai
import pytest
from helpers.server import HI, data_url, encoded
from helpers.vision import picture


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}, True),
    ],
)
def test_chat_completions(server, options, thinks):
    create, expected = server.openai.chat.completions.create, ("ZZZ", "") if thinks else ("", "ZZZ")
    messages = [create(model="thinker", messages=HI, **options).choices[0].message.model_dump()]
    deltas = [
        chunk.choices[0].delta.model_dump() for chunk in create(model="thinker", messages=HI, stream=True, **options)
    ]
    for parts in (messages, deltas):
        texts = ("".join(part.get(key) or "" for part in parts) for key in ("reasoning_content", "content"))
        assert tuple(texts) == expected


def test_responses(server):
    options = {"model": "thinker", "input": "hi", "reasoning": {"effort": "low"}}
    with server.openai.responses.stream(**options) as stream:
        events = list(stream)
    assert "".join(event.delta for event in events if event.type == "response.reasoning_text.delta") == "ZZZ"
    for response in (events[-1].response, server.openai.responses.create(**options)):
        assert (response.output[0].type, response.output[0].content[0].text) == ("reasoning", "ZZZ")
        assert response.output_text == ""
    history = [*HI, response.output[0].model_dump(exclude_none=True), *HI]
    assert server.openai.responses.create(model="thinker", input=history).output_text == "ZZZ"


def test_ollama(server):
    assert "thinking" in server.ollama.show("thinker").capabilities
    message = server.ollama.chat("thinker", HI, think=True).message
    assert (message.thinking, message.content) == ("ZZZ", "")
    parts = list(server.ollama.generate("thinker", "hi", think=True, stream=True))
    assert "".join(part.thinking or "" for part in parts) == "ZZZ"
    assert server.ollama.chat("thinker", HI, think=False).message.content == "ZZZ"
    with pytest.raises(ollama.ResponseError, match="does not support thinking"):
        server.ollama.chat("Tiny", HI, think=True)


def test_on_ollamas_api_a_model_thinks_unless_told_not_to(server):
    assert server.ollama.chat("thinker", HI).message.thinking == "ZZZ"
    first = server.ollama.generate("thinker", "hi")
    second = server.ollama.generate("thinker", "hi", context=first.context)
    assert (first.thinking, first.response) == (second.thinking, second.response) == ("ZZZ", "")
    assert server.ollama.generate("thinker", "hi", raw=True).response == "ZZZ"


def test_a_budget_for_thinking(server):
    for more in ({"thinking_budget": 1}, {"reasoning_budget_tokens": 1}, {"reasoning": {"max_tokens": 1}}):
        options = {"model": "thinker", "messages": HI, "reasoning_effort": "high", "extra_body": more}
        message = server.openai.chat.completions.create(**options).choices[0].message
        assert (message.reasoning, message.content) == ("Z", "Z")
    message = server.ollama.chat("thinker", HI, options={"thinking_budget": 1}).message
    assert (message.thinking, message.content) == ("Z", "Z")


def test_the_image_budget(server):
    image = picture(60, 60)

    def through_openai(budget):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(image)}}]}]
        options = {"model": "thinker", "messages": messages, "extra_body": {"image_tokens": budget}}
        return server.openai.chat.completions.create(**options).usage.prompt_tokens

    def through_ollama(budget):
        options = {"images": [encoded(image)], "options": {"image_tokens": budget}}
        return server.ollama.generate("thinker", "hi", **options).prompt_eval_count

    for tokens in (through_openai, through_ollama):
        assert tokens(140) - tokens(70) == 11 * 11 - 8 * 8
    with pytest.raises(openai.BadRequestError, match="70, 140"):
        through_openai(100)
