"""A misspelt model's name gets a suggestion."""

import shutil

import pytest
from helpers import FIXTURE
from helpers.ollama import add_to_store
from helpers.stores import cli
from starlette.testclient import TestClient

import gemmule
from gemmule.sources.nearest import did_you_mean

NAMES = ["gemma3:1b", "gemma3:27b", "gemma3n:e2b", "smollm2:latest", "google/gemma-2-2b-it", "models/a/tiny-q4_0.gguf"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gema3:1b", "gemma3:1b"),
        ("gemma3-27b", "gemma3:27b"),
        ("gemma3n", "gemma3n:e2b"),
        ("Smolm2", "smollm2:latest"),
        ("smol", "smollm2:latest"),
        ("gemma-2-2b-it", "google/gemma-2-2b-it"),
        ("models/a/tiny-q4_0", "models/a/tiny-q4_0.gguf"),
        ("models/a/other.gguf", None),
        ("mistral:latest", None),
        ("x" * 10**6, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_nearest_name(typed, meant):
    assert did_you_mean(typed, NAMES) == (f" Did you mean {meant}?" if meant else "")


def test_from_both_stores_in_each_command(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMULE_MODELS", str(tmp_path / "own"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    add_to_store(tmp_path / "ollama", "registry.ollama.ai/library/theirs/1b", model=tiny_gguf.read_bytes())
    cli("cp", "theirs:1b", "keeper")
    for command in (["bench", "{}"], ["inspect", "{}"], ["show", "{}"], ["rm", "{}"], ["cp", "{}", "b"]):
        for typed, meant in {"thiers:1b": "theirs:1b", "keper": "keeper:latest"}.items():
            with pytest.raises(gemmule.ModelFileError, match=f"Did you mean {meant}"):
                cli(*(word.format(typed) for word in command))


def test_from_nearby_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURE, "my models/tiny-it")
    (tmp_path / "gemma-q4.gguf").touch()
    (tmp_path / "gemma-q5.txt").touch()
    for typed, meant in {
        "gemma-q5.gguf": "gemma-q4.gguf",
        "gemma-q4": "gemma-q4.gguf",
        "my models/tiny_it": "my models/tiny-it",
        "my modles/tiny-it": "my models/tiny-it",
    }.items():
        with pytest.raises(gemmule.ModelFileError, match=f"Did you mean {meant}"):
            gemmule.inspect(typed)


def test_from_the_hubs_cache_unless_the_name_is_right(nearby, tmp_path):
    (tmp_path / "cache" / "models--org--tiny-it" / "snapshots").mkdir(parents=True)
    nearby.repos["org/tiny-pt"] = {"config.json": b"{}", "model.safetensors": b""}
    nearby.gated = {"org/tiny-pt"}
    with pytest.raises(gemmule.HubError, match="Did you mean org/tiny-it"):
        gemmule.load("org/tiny_it")
    with pytest.raises(gemmule.HubError, match=r"is gated[^?]*$"):
        gemmule.load("org/tiny-pt")


def test_in_the_servers_404(tiny_gguf):
    with TestClient(gemmule.asgi_app(str(tiny_gguf)), base_url="http://localhost") as client:
        (name,) = (each["id"] for each in client.get("/v1/models").json()["data"])
        refused = client.post("/v1/completions", json={"model": "tinny", "prompt": "a"})
    assert refused.status_code == 404 and f"Did you mean {name}?" in refused.json()["error"]["message"]
