"""`gemmule serve` as a real process."""

import base64
import contextlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import anthropic
import httpx
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Oslo", "Kraków"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
SCHEMA = WEATHER["function"]["parameters"]
HI = [{"role": "user", "content": "hi"}]


def eventually(condition, seconds=120):
    """The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def encoded(image, format="PNG"):
    image.save(file := io.BytesIO(), format, lossless=True)
    return base64.b64encode(file.getvalue()).decode()


def data_url(image, format="PNG"):
    return f"data:image/{format.lower()};base64,{encoded(image, format)}"


@contextlib.contextmanager
def unread_request(server, body, path="/v1/completions"):
    content = json.dumps(body)
    with server.connect() as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        yield connection


class Server:
    def __init__(self, *arguments, key=None, prelude=None, **environment):
        """`prelude` is Python that the process runs first."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        program = ["-c", f"{prelude}\nfrom gemmule.__main__ import main; main()"] if prelude else ["-m", "gemmule"]
        command = [sys.executable, *program, "serve", *map(str, arguments), "--port", "0"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command + (["--api-key", key] if key else []), stderr=log, env=os.environ | environment
            )
        try:
            self.url = eventually(lambda: self._alive() and re.search(r" at (http://\S+)\n", self.log))[1]
            self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
            eventually(lambda: self._alive() and self.http.get("/health").status_code == 200)
        except BaseException:
            self.process.kill()
            raise
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=direct)
        self.ollama = ollama.Client(self.url, trust_env=False)
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        self.anthropic = anthropic.Anthropic(
            base_url=self.url, api_key=key or "none", max_retries=0, http_client=direct
        )

    @property
    def log(self):
        return self._log.read_text()

    def _alive(self):
        assert self.process.poll() is None, self.log[-2000:]
        return True

    def connect(self):
        address = urlsplit(self.url)
        return socket.create_connection((address.hostname, address.port), timeout=120)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples if each.name.removeprefix("gemmule_") == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_until_idle(self):
        names = ("queue_length", "requests_running", "requests_waiting", "cache_pages_used")
        eventually(lambda: not any(map(self.metric, names)))

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self.process.terminate()
        try:
            assert self.process.wait(60) == 0 or error
            assert "Traceback" not in self.log, self.log[-2000:]
        finally:
            self.process.kill()
            self.http.close()
            self._folder.cleanup()
