"""One server with an embedder and a chat model, through the official clients."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import openai
import pytest
from helpers import FIXTURE
from helpers.embedders import CONTEXT, PROSE, TEXTS
from helpers.server import HI, Server, data_url
from helpers.vision import picture

import gemmule

pytestmark = pytest.mark.xdist_group("embedders")


@pytest.fixture(scope="module")
def both(embedder, tmp_path_factory):
    path = tmp_path_factory.mktemp("embedding") / "models.toml"
    sources = {"embedder": embedder(2).folder, "writer": FIXTURE}
    path.write_text("".join(f'[[models]]\nname = "{k}"\nsource = {json.dumps(str(v))}\n' for k, v in sources.items()))
    with Server(path, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="module")
def local(embedder):
    with gemmule.load(embedder(2).folder) as loaded:
        yield loaded


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_openai(both, local, encoding):
    reply = both.openai.embeddings.create(model="embedder", input=TEXTS[1:], dimensions=32, encoding_format=encoding)
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert np.array_equal(np.float32([each.embedding for each in reply.data]), local.encode(TEXTS[1:], dimensions=32))
    assert reply.usage.prompt_tokens == sum(len(local.tokenize(text)) + 1 for text in TEXTS[1:])


def test_token_ids_must_be_the_models_own(both, local):
    for ids in (local.tokenize("hello"), [local.tokenize("hello")]):
        (only,) = both.openai.embeddings.create(model="embedder", input=ids).data
        assert np.array_equal(np.float32(only.embedding), local.encode("hello"))
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        both.openai.embeddings.create(model="embedder", input=[[153, 39]])


def test_pictures_and_prompts(both, local):
    body = {"input": {"image": data_url(picture()), "text": "a"}, "prompt_name": "query"}
    (only,) = both.http.post("/v1/embeddings", json=body).json()["data"]
    expected = local.encode({"image": picture(), "text": "a"}, prompt_name="query")
    assert np.array_equal(np.float32(only["embedding"]), expected)


def test_ollama(both, local):
    client = both.ollama
    assert np.array_equal(
        np.float32(client.embed("embedder", TEXTS, dimensions=8).embeddings), local.encode(TEXTS, dimensions=8)
    )
    assert np.array_equal(np.float32(client.embeddings("embedder", "a").embedding), local.encode("a"))
    assert client.embed("embedder", "").embeddings == client.embeddings("embedder", "").embedding == []
    assert "embedding" in client.show("embedder").capabilities
    assert "completion" not in client.show("embedder").capabilities


def test_ollama_cuts_by_default_and_says_so(both, local):
    reply = both.http.post("/api/embed", json={"model": "embedder", "input": ["a", PROSE]})
    assert reply.headers["X-Gemmule-Truncated"] == "1"
    assert np.array_equal(np.float32(reply.json()["embeddings"][1]), local.encode(PROSE, truncate=True))
    assert both.ollama.embed("embedder", PROSE).prompt_eval_count == CONTEXT
    assert both.ollama.embed("embedder", PROSE, options={"num_ctx": 50}).prompt_eval_count == 50
    with pytest.raises(ollama.ResponseError, match="context of"):
        both.ollama.embed("embedder", PROSE, truncate=False)


def test_rerank(both, local):
    body = {"query": "station", "documents": TEXTS[1:], "top_n": 3, "return_documents": True}
    results = both.http.post("/v1/rerank", json=body).json()["results"]
    assert [(each["index"], each["relevance_score"]) for each in results] == local.rerank("station", TEXTS[1:])[:3]
    assert all(each["document"]["text"] == TEXTS[1:][each["index"]] for each in results)


BAD = [
    ("/v1/embeddings", {"input": ""}, "empty"),
    ("/v1/embeddings", {"input": []}, "empty"),
    ("/v1/embeddings", {}, "input is required"),
    ("/v1/embeddings", {"input": ["a", PROSE]}, "input[1]: The input has"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, "2048"),
    ("/v1/embeddings", {"input": ["a", None]}, "input[1] should be a string"),
    ("/v1/embeddings", {"input": "a", "dimensions": 49}, "dimensions"),
    ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ("/v1/embeddings", {"input": {"audio": base64.b64encode(b"RIFF, no more").decode()}}, "sound"),
    ("/v1/embeddings", {"input": {"image": "file:///etc/hostname"}}, "reads no file"),
    ("/v1/embeddings", {"input": "a", "model": "writer"}, "does not support embeddings"),
    ("/v1/rerank", {"query": "a", "documents": []}, "empty"),
    ("/v1/chat/completions", {"model": "embedder", "messages": HI}, "is an embedding model"),
    ("/api/generate", {"model": "embedder", "prompt": "hi"}, "is an embedding model"),
]


def test_bad_requests_are_told_why_and_harm_no_other(both, local):
    with ThreadPoolExecutor(4) as threads:
        good = threads.submit(both.ollama.embed, "embedder", TEXTS * 10)
        chat = threads.submit(both.http.post, "/v1/chat/completions", json={"messages": HI, "max_tokens": 3})
        for path, body, cause in BAD:
            reply = both.http.post(path, json=body)
            assert reply.status_code == 400 and cause in reply.text, (body, reply.text)
    assert np.array_equal(np.float32(good.result().embeddings), local.encode(TEXTS * 10))
    assert chat.result().json()["model"] == "writer"
