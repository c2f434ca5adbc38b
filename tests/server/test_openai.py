"""Through the official client, against the library's own answers."""

import json
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from helpers import log_softmax, random_ids
from helpers.masks import CAT_BOX, IMAGE
from helpers.server import CLOCK, HI, SCHEMA, WEATHER, data_url, encoded
from helpers.vision import picture
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

import gemmule

SEEDED = {"temperature": 1.5, "seed": 3, "max_tokens": 24}


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "Kraków"]
    dry: bool


def chat(server, messages=HI, model="tiny", **options):
    return server.openai.chat.completions.create(model=model, messages=messages, **options)


def image_part(image, format="PNG"):
    return {"type": "image_url", "image_url": {"url": data_url(image, format)}}


def test_models(server):
    assert [model.id for model in server.openai.models.list()][:4] == ["Tiny", "endless", "seeing:4b", "org/pali"]
    assert server.openai.models.retrieve("ORG/pali:latest").id == "org/pali"
    with pytest.raises(openai.NotFoundError, match="This server has: Tiny"):
        chat(server, model="gpt-4")


def test_a_chat_is_the_librarys(server, tiny_model):
    expected, answer = tiny_model.chat(HI, **SEEDED), chat(server, **SEEDED)
    ChatCompletion.model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == (
        expected.text,
        expected.finish_reason,
        "tiny",
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.tokens),
    )


def test_unset_options_are_the_checkpoints(server, tiny_model):
    unset = {"temperature": None, "top_p": None, "stop": "", "tools": [], "tool_choice": "", "unknown": {"a": 1}}
    answer = chat(server, seed=5, max_completion_tokens=20, extra_body=unset).choices[0].message.content
    assert (
        answer
        == tiny_model.chat(HI, seed=5, max_tokens=20).text
        != tiny_model.chat(HI, temperature=0, max_tokens=20).text
    )


def test_a_stream_of_several_choices(server):
    options = {"n": 3, "logprobs": True, "top_logprobs": 2, **SEEDED}
    whole, chunks = (
        chat(server, **options),
        list(chat(server, stream=True, stream_options={"include_usage": True}, **options)),
    )
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[-1].choices == [] and chunks[-1].usage == whole.usage
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert own[0].delta.role == "assistant" and [each.finish_reason for each in own[-2:]] == [
            None,
            choice.finish_reason,
        ]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [entry for each in own if each.logprobs for entry in each.logprobs.content] == choice.logprobs.content
        spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert spelled.decode(errors="replace") == choice.message.content
    raw = server.http.post("/v1/chat/completions", json={"messages": HI, "stream": True, "max_tokens": 2})
    assert raw.headers["content-type"].startswith("text/event-stream") and raw.text.endswith("}\n\ndata: [DONE]\n\n")


def test_stops_biases_limits_and_the_cache(server, tiny_model):
    token = tiny_model.tokenize("the")[-1]
    word, biased = tiny_model.detokenize([token]), {"logit_bias": {str(token): 100}, "max_tokens": 4}
    assert chat(server, **biased).choices[0].message.content == word * 4
    for stop, text, reason in [(word[-1] + word[0], word[:-1], "stop"), ([word * 5], word * 4, "length")]:
        (choice,) = chat(server, stop=stop, **biased).choices
        assert (choice.message.content, choice.finish_reason) == (text, reason)
    long = [{"role": "user", "content": "A question that fills some pages. " * 9}]
    first, second = (chat(server, long, max_tokens=0).usage for _ in range(2))
    assert first.completion_tokens == 0 and first.prompt_tokens - 32 <= second.prompt_tokens_details.cached_tokens


def test_a_full_context_ends_with_length(server):
    answer = server.openai.completions.create(model="tiny", prompt=random_ids(2040), extra_body={"ignore_eos": True})
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 2048)


def test_completions_take_every_form_of_prompt(server, tiny_model):
    def texts(prompt, **options):
        return [
            each.text
            for each in server.openai.completions.create(model="tiny", prompt=prompt, **SEEDED, **options).choices
        ]

    a, b = (tiny_model.generate(prompt, **SEEDED).text for prompt in "ab")
    assert texts("a") == texts(tiny_model.tokenize("a")) == [a]
    assert texts(["a", "b"]) == texts(list(map(tiny_model.tokenize, "ab"))) == texts(["a", "b"], n=2)[::2] == [a, b]
    assert texts(["a", "b"], echo=True) == ["a" + a, "b" + b]


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_echo_scores_the_prompt_as_transformers_does(server, vision, new_tokens):
    import torch

    ids, reference = [2, *random_ids(300)], vision("gemma3")
    expected = log_softmax(reference.logits({"input_ids": torch.tensor([ids])}))
    options = {
        "model": "seeing:4b",
        "prompt": ids,
        "echo": True,
        "logprobs": 1,
        "max_tokens": new_tokens,
        "temperature": 0,
    }
    scores = server.openai.completions.create(**options).choices[0].logprobs
    assert len(scores.tokens) == len(ids) + new_tokens and scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1 : len(ids)] == pytest.approx(expected[np.arange(300), ids[1:]], abs=0.002)
    assert [max(top.values()) for top in scores.top_logprobs[1 : len(ids)]] == pytest.approx(
        expected[:-1].max(1), abs=0.002
    )
    streamed = [chunk.choices[0].logprobs for chunk in server.openai.completions.create(stream=True, **options)]
    assert [value for each in streamed for value in each.token_logprobs] == scores.token_logprobs


def test_offsets_point_into_the_echoed_text(server):
    (choice,) = server.openai.completions.create(
        model="tiny", prompt="the é cat", echo=True, logprobs=0, max_tokens=0
    ).choices
    pairs = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[1:]
    assert all(choice.text.startswith(token, at) for token, at in pairs if not token.startswith("bytes:")) and pairs


def test_structured_output(server):
    answer = server.openai.chat.completions.parse(model="tiny", messages=HI, response_format=Forecast, seed=1)
    assert isinstance(answer.choices[0].message.parsed, Forecast) and answer.choices[0].message.content.endswith("}")
    assert chat(server, response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"


def test_a_tool_call_and_its_result(server):
    options = {
        "tools": [WEATHER, CLOCK],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "seed": 1,
    }
    (choice,) = chat(server, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    with server.openai.chat.completions.stream(model="tiny", messages=HI, **options) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )

    history = [*HI, choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    assert (
        chat(server, history, tools=[WEATHER], tool_choice="none", max_tokens=2).choices[0].message.tool_calls is None
    )
    prompt = server.http.post("/apply-template", json={"messages": history}).json()["prompt"]
    assert '{"name": "weather", "content": "Rain."}' in prompt and '"arguments": {"city": ' in prompt

    (old,) = chat(server, functions=[CLOCK["function"]], function_call={"name": "clock"}).choices
    assert (old.finish_reason, old.message.function_call.arguments) == ("function_call", "{}")


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_images(server, vision, format):
    expected = gemmule.load(vision("gemma3").folder).chat("What?", images=[picture()], **SEEDED)
    content = [image_part(picture(), format), {"type": "text", "text": "What?"}]
    assert (
        chat(server, [{"role": "user", "content": content}], "seeing:4b", **SEEDED).choices[0].message.content
        == expected.text
    )


def test_paligemma_answers_the_last_text_about_the_latest_images(server, paligemma):
    def answer(*messages):
        return chat(server, messages, "org/pali", **SEEDED).choices[0].message.content

    def user(*content):
        return {
            "role": "user",
            "content": [{"type": "text", "text": c} if isinstance(c, str) else image_part(c) for c in content],
        }

    system, reply = {"role": "system", "content": "Be kind."}, {"role": "assistant", "content": "a cat"}
    expected = paligemma.generate("ocr", images=[picture()], **SEEDED).text
    assert answer(system, user(picture(seed=1), "a"), reply, user("b", picture()), reply, user("ocr")) == expected
    assert answer(user("ocr", picture(seed=1)), reply, user(picture())) == expected
    assert (
        answer(system, user("Give this chat a title.")) == paligemma.generate("Give this chat a title.", **SEEDED).text
    )
    assert "<loc0341><loc0000>" in chat(server, [user(picture(), "detect cat")], "finder").choices[0].message.content


def test_detect_and_segment(server, decoder):
    import torch

    boxes = server.http.post("/v1/detect", json={"model": "finder", "image": encoded(IMAGE), "labels": "cat"}).json()
    assert (boxes["width"], boxes["height"], boxes["detections"][0]) == (
        300,
        120,
        {"label": "cat", "box": list(CAT_BOX), "mask": None},
    )
    masks = server.http.post(
        "/v1/segment", json={"model": "finder", "image": data_url(IMAGE), "labels": ["cat"]}
    ).json()
    runs = masks["detections"][0]["mask"]
    mask = np.repeat(np.arange(len(runs["counts"])) % 2, runs["counts"]).reshape(runs["size"], order="F")
    logits = torch.nn.functional.interpolate(decoder[1], (80, 200), mode="bilinear")[0, 0].numpy()
    assert np.array_equal(mask[40:, :200][np.abs(logits) > 1e-5], logits[np.abs(logits) > 1e-5] > 0)
    unnamed = server.http.post("/v1/detect", json={"image": encoded(IMAGE), "labels": "cat", "max_tokens": 2}).json()
    assert (unnamed["model"], unnamed["finish_reason"]) == ("org/pali", "length")


def test_responses(server, tiny_model):
    options = {"model": "tiny", "instructions": "Be brief.", "input": "hi", "max_output_tokens": 12, "temperature": 0}
    expected = tiny_model.chat([{"role": "system", "content": "Be brief."}, *HI], max_tokens=12, temperature=0)
    response = server.openai.responses.create(**options)
    Response.model_validate(response.to_dict())
    assert (response.output_text, response.status, response.usage.output_tokens) == (expected.text, "incomplete", 12)
    events = list(server.openai.responses.create(stream=True, **options))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == events[-1].response.output_text
        == expected.text
    )
    with server.openai.responses.stream(model="tiny", input="hi", text_format=Forecast) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Forecast)


def test_responses_with_tools_and_images(server):
    options = {"model": "tiny", "tools": [{"type": "function", **WEATHER["function"]}]}
    with server.openai.responses.stream(input="hi", tool_choice="required", **options) as stream:
        (call,) = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    items = [*HI, call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}]
    made = {"id": call.call_id, "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
    messages = [
        *HI,
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Rain."},
    ]
    response = server.openai.responses.create(input=items, max_output_tokens=9, temperature=0, **options)
    assert (
        response.output_text
        == chat(server, messages, tools=[WEATHER], max_tokens=9, temperature=0).choices[0].message.content
    )

    content = [{"type": "input_image", "image_url": data_url(picture())}, {"type": "input_text", "text": "a"}]
    seen = server.openai.responses.create(
        model="seeing:4b", input=[{"role": "user", "content": content}], max_output_tokens=1
    )
    assert seen.usage.input_tokens > 49


def test_tokenize(server, tiny_model):
    tokens = server.http.post("/tokenize", json={"content": "a cat", "add_special": True}).json()["tokens"]
    assert (
        tokens
        == tiny_model.tokenize("a cat")
        == [2, *server.http.post("/tokenize", json={"content": "a cat"}).json()["tokens"]]
    )
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"content": "<bos>a cat"}
