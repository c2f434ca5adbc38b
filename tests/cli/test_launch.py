"""`gemmule launch`, with a stand-in that reports how it was started. tests/real has the agents themselves."""

import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from helpers import FIXTURE
from helpers.server import Server, eventually
from typer.testing import CliRunner

import gemmule
from gemmule.cli import app
from gemmule.cli.launch import agents

pytestmark = pytest.mark.xdist_group("launch")

NAME = """org/it's "odd" 5% $x#?"""
KEY = "the-servers-own-key"
STAND_IN = f"""#!{sys.executable} -IS
import json, os, signal, sys
settings = sys.argv[2] if sys.argv[1:2] == ["--settings"] else None
seen = {{"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}}
seen |= {{"settings": json.load(open(settings)), "mode": os.stat(settings).st_mode & 0o777}} if settings else {{}}
signal.signal(signal.SIGINT, lambda *_: open("interrupted", "w").close())
with open("seen.partial", "w") as file:
    json.dump(seen, file)
os.rename("seen.partial", "seen.json")
while "wait" in sys.argv:
    signal.pause()
sys.exit(7)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory, embedder):
    folder = tmp_path_factory.mktemp("launch")
    table = f"[[models]]\nname = {json.dumps(NAME)}\nsource = {json.dumps(str(FIXTURE))}\ntuned = true\ncontext = 200\n"
    (folder / "models.toml").write_text(f"{table}[[models]]\nname = 'vectors'\nsource = '{embedder(1).folder}'\n")
    with Server(folder / "models.toml", key=KEY, GEMMULE_SERVERS=str(folder / "servers")) as server:
        server.records = folder / "servers"
        yield server


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder too. The agents are in `bin`."""
    (tmp_path / "bin").mkdir()
    for name in agents.AGENTS:
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("no_proxy", "inside.example")
    monkeypatch.setenv("GEMMULE_SERVERS", "off")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def launch(*arguments):
    result = CliRunner().invoke(app, ["launch", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 7, result.output
    return json.loads(Path("seen.json").read_text())


def what_it_was_told(agent, seen):
    """The address, key, model and context."""
    environment = seen["environment"]
    if agent == "claude":
        assert seen["settings"]["env"].items() <= environment.items() and seen["mode"] == 0o600
        assert not Path(seen["arguments"][1]).exists()
        assert seen["settings"]["permissions"] == {"disableAutoMode": "disable"}
        own = seen["settings"]["env"]
        (model,) = {value for name, value in own.items() if name.endswith("_MODEL")}
        return own["ANTHROPIC_BASE_URL"], own["ANTHROPIC_AUTH_TOKEN"], model, int(own["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
    if agent == "codex":
        words = seen["arguments"]
        config = tomllib.loads("\n".join(words[at + 1] for at, word in enumerate(words) if word == "-c"))
        provider = config["model_providers"][config["model_provider"]]
        url, key = provider["base_url"].removesuffix("/v1"), environment[provider["env_key"]]
        return url, key, config["model"], config["model_context_window"]
    config = json.loads(environment["OPENCODE_CONFIG_CONTENT"])
    assert config["permission"] == {"bash": "deny"} and config["small_model"] == config["model"]
    provider, _, model = config["model"].partition("/")
    assert config["enabled_providers"] == [provider]
    options, models = config["provider"][provider]["options"], config["provider"][provider]["models"]
    return options["baseURL"].removesuffix("/v1"), options["apiKey"], model, models[model]["limit"]["context"]


@pytest.mark.parametrize("agent", agents.AGENTS)
def test_an_agent_gets_a_running_server_and_its_context(agent, running, home, monkeypatch, caplog):
    monkeypatch.setenv("GEMMULE_SERVERS", str(running.records))
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"permission": {"bash": "deny"}}')
    seen = launch(agent, "--model", NAME, "--", "--help", "a b")
    url, key, model, context = what_it_was_told(agent, seen)
    assert (url, model, context) == (running.url, NAME, 200) and "may not fit" in caplog.text
    assert running.http.get("/v1/models", headers={"x-api-key": key}).status_code == 200
    assert seen["arguments"][-2:] == ["--help", "a b"] and key not in str(seen["arguments"])
    assert KEY not in str(seen) and seen["environment"]["NO_PROXY"] == "inside.example,127.0.0.1"
    assert {each.name for each in home.iterdir()} == {"bin", "seen.json"}


def test_a_named_server_and_a_shorter_context(running, home, monkeypatch):
    arguments = ["codex", "--model", NAME, "--host", running.url]
    with pytest.raises(gemmule.OptionError, match="Set GEMMULE_API_KEY"):
        launch(*arguments)
    monkeypatch.setenv("GEMMULE_API_KEY", KEY)
    assert what_it_was_told("codex", launch(*arguments, "--context", 100)) == (running.url, KEY, NAME, 100)
    for more, cause in [
        (["--context", 300], "has a context of 200 tokens"),
        (["--quantize", "q8_0"], "--quantize cannot change a server"),
        (["--model", "other"], "'other' was not found"),
        (["--model", "vectors"], "cannot call tools"),
    ]:
        with pytest.raises(gemmule.GemmuleError, match=cause):
            launch(*arguments, *more)


def test_mistakes_are_named(home, monkeypatch):
    monkeypatch.setattr("gemmule.tools.recommending.bandwidth", lambda: 20e9)
    (home / "bin" / "codex").unlink()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for arguments, cause in [
            (["vim", "-m", "m"], "Choose one of: claude, codex, opencode"),
            (["Claude-Code"], "gemmule launch claude --model NAME"),
            (["codex", "-m", "m"], "npm install -g @openai/codex"),
            (["claude", "-m", "m", "--context", 0], "context"),
            (["claude", "-m", "m", "--host", f"127.0.0.1:{unused.getsockname()[1]}"], "No gemmule server answers"),
            (["claude", "-m", "m", "--host", "ftp://127.0.0.1"], "--host must be a URL"),
            (["claude", "-m", "missing.gguf"], "The server could not start. missing.gguf does not exist"),
        ]:
            with pytest.raises(gemmule.GemmuleError, match=cause):
                launch(*arguments)
    assert not (home / "seen.json").exists()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_is_started_for_the_agent_and_ends_with_it(ending, running, home, monkeypatch, tiny_gguf):
    monkeypatch.setenv("GEMMULE_SERVERS", str(running.records))  # it lacks the model
    (home / "numpy.py").write_text("raise SystemExit('A file of the project was imported.')")
    (home / "-a model.gguf").symlink_to(tiny_gguf)
    command = [
        sys.executable,
        "-P",
        "-m",
        "gemmule",
        "launch",
        "codex",
        "--model=-a model.gguf",
        "--context=96",
        "wait",
    ]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: process.poll() is not None or (home / "seen.json").exists())
            assert process.poll() is None, process.stderr.read()
            seen = json.loads((home / "seen.json").read_text())
            url, key, model, context = what_it_was_told("codex", seen)
            (server,) = (each for each in psutil.Process(process.pid).children() if each.pid != seen["pid"])
            assert (model, context, urlsplit(url).hostname) == ("-a model", 96, "127.0.0.1")
            assert key not in str(server.cmdline()) and len(list(running.records.iterdir())) == 1

            os.killpg(process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
            eventually((home / "interrupted").exists)
            with httpx.Client(base_url=url, trust_env=False) as client:
                assert client.get("/v1/models").status_code == 401
                assert client.get("/v1/models", headers={"x-api-key": key}).status_code == 200

            process.send_signal(ending)
            assert process.wait(60) == (128 + ending if ending == signal.SIGTERM else -ending)
            eventually(lambda: has_ended(server))
        finally:
            if process.returncode != 128 + signal.SIGTERM:
                os.killpg(process.pid, signal.SIGKILL)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
