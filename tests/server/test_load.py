"""Many clients, clients that leave, and the end of the server."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from helpers import FIXTURE, random_ids
from helpers.server import HI, SCHEMA, WEATHER, Server, data_url, eventually, unread_request
from helpers.vision import picture

import gemmule

ENDLESS = {"prompt": "a", "ignore_eos": True}


def cramped(source, context):
    """Arguments that leave the cache room for one request of the full context."""
    return (
        source,
        "--context",
        context,
        "--memory",
        gemmule.inspect(source, context=context).memory_bytes,
        "--threads",
        1,
    )


def test_64_clients_on_a_cache_too_small_for_them():
    prompts = [random_ids(20 + 2 * index, seed=index) for index in range(64)]
    options = {"max_tokens": 100, "temperature": 0}
    alone = gemmule.load(FIXTURE, threads=1)
    expected = [alone.generate(prompt, ignore_eos=True, **options).text for prompt in prompts]
    with Server(*cramped(FIXTURE, 256)) as server:

        def ask(prompt, **more):
            return server.openai.completions.create(
                model="hf", prompt=prompt, extra_body={"ignore_eos": True}, **options, **more
            )

        assert server.metric("cache_pages") < 20
        with ThreadPoolExecutor(64) as clients:
            assert (
                list(clients.map(lambda p: "".join(c.choices[0].text for c in ask(p, stream=True)), prompts))
                == expected
            )
        assert [choice.text for choice in ask(prompts).choices] == expected
        server.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_work_and_frees_its_pages(server, stream):
    before = server.metric("http_requests_total", status="499")
    with unread_request(server, {"model": "endless", "prompt": "a", "stream": stream, "n": 2}):
        eventually(lambda: server.metric("requests_running", model="endless") == 2)
        assert server.metric("cache_pages_used") > 0
    server.wait_until_idle()
    assert server.metric("http_requests_total", status="499") == before + 1


def test_2000_mixed_requests_leak_nothing(vision):
    def one(seed):
        rng = random.Random(seed)
        text = [{"role": "user", "content": " ".join(map(str, rng.sample(range(999), rng.randint(1, 9))))}]
        match seed % 10:
            case 0 | 1 | 2:
                with unread_request(server, ENDLESS | {"stream": seed % 10 > 0}) as connection:
                    return connection.recv(300) if seed % 10 == 2 else None
            case 3:
                path, body, status = "/v1/chat/completions", {"messages": text, "temperature": "hot"}, 400
            case 4:
                path, body, status = "/v1/completions", {"prompt": ["fine", [10**6]], "ignore_eos": True}, 400
            case 5:
                image = {"type": "image_url", "image_url": data_url(picture(seed=seed // 10 % 4))}
                path, body, status = "/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]}, 200
            case 6:
                path, body, status = "/api/chat", {"messages": text, "format": SCHEMA}, 200
            case 7:
                path, body, status = "/v1/responses", {"input": text, "stream": True}, 200
            case _:
                tools = [WEATHER] * (seed % 50 == 8)
                path, body, status = "/v1/chat/completions", {"messages": text, "n": 2, "tools": tools}, 200
        limits = {"max_tokens": 3, "max_output_tokens": 3, "options": {"num_predict": 3}}
        assert server.http.post(path, json=limits | body).status_code == status
        return None

    def memory_after(seeds):
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(one, seeds))
        server.wait_until_idle()
        return psutil.Process(server.process.pid).memory_info().rss

    with Server(*cramped(vision("gemma3").folder, 1024), GEMMULE_CHECKED="0") as server:
        warm = memory_after(range(400))
        assert memory_after(range(400, 2000)) - warm < 8 << 20


def test_a_full_queue_is_a_503_and_shutdown_lets_answers_end():
    with Server(FIXTURE, "--context", 100_000, "--max-queue", 2, "--threads", 1) as server:
        with unread_request(server, ENDLESS), unread_request(server, ENDLESS):
            eventually(lambda: server.metric("queue_length") == 2)
            refused = server.http.post("/api/generate", json={"prompt": "a"})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1") and "--max-queue" in refused.text
        server.wait_until_idle()

        with server.http.stream(
            "POST", "/v1/completions", json=ENDLESS | {"stream": True, "max_tokens": 1500}
        ) as response:
            server.process.terminate()
            *_, last, done = filter(None, response.iter_lines())
        assert '"finish_reason":"length"' in last and done == "data: [DONE]"
        assert server.process.wait(60) == 0
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")


def test_metrics_and_the_log(server):
    names = ("generated_tokens_total", "time_to_first_token_seconds_count", "decode_tokens_per_second_count")
    before = [server.metric(name, model="endless") for name in names]
    messages = [*HI, {"role": "user", "content": "my diary"}]
    answer = server.openai.chat.completions.create(
        model="endless", messages=messages, max_tokens=7, extra_query={"q": "diary"}
    )
    assert [server.metric(name, model="endless") - was for name, was in zip(names, before, strict=True)] == [7, 1, 1]
    server.http.get("/x%0Aforged line")
    line = rf"POST /v1/chat/completions 200 [\d.]+s model=endless prompt={answer.usage.prompt_tokens} answer=7\n"
    eventually(lambda: re.search(line, server.log) and "forged" in server.log)
    assert (
        "diary" not in server.log and "\nforged" not in server.log and "forged" not in server.http.get("/metrics").text
    )
