"""A server that has the agent's model loaded: one that was named, one that is running, or one started for the run."""

import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2

from gemmule import GemmuleError, OptionError, StateError, UnsupportedError
from gemmule.cli.output import note
from gemmule.cli.remote.client import Client
from gemmule.cli.serve import absolute_if_found, flags_for
from gemmule.server.http import address
from gemmule.server.http.access import is_loopback
from gemmule.server.records import running_servers

ANSWER_SECONDS = 60  # for anything but loading a model
STOP_SECONDS = 5


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = field(repr=False)
    model: str  # as the server names it
    context: int
    capabilities: frozenset[str]
    local_host: str | None  # the host of the URL, if that is this machine


class _NoSuchModelError(GemmuleError):
    pass


@dataclass(frozen=True)
class _Server:
    url: str
    key: str = field(repr=False)
    is_local: bool = True

    def ask(self, path: str, body: dict[str, Any] | None = None, seconds: float | None = ANSWER_SECONDS) -> Any:
        try:
            reply = httpx2.request(
                "POST" if body else "GET",
                self.url + path,
                json=body,
                headers={b"Authorization": f"Bearer {self.key}".encode()},
                timeout=httpx2.Timeout(seconds, connect=10),
                trust_env=not self.is_local,
            )
            answer = dict(reply.json())
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, TypeError):
            raise StateError(f"No gemmule server answers at {self.url}.") from None
        if reply.status_code == 401:
            raise OptionError(f"{self.url} needs its API key. Set GEMMULE_API_KEY to it.")
        if reply.is_error:
            fault = answer.get("error")
            kind = _NoSuchModelError if reply.status_code == 404 else GemmuleError
            raise kind(f"{self.url} answered: {fault.get('message') if isinstance(fault, dict) else fault}")
        return answer

    def endpoint(self, model: str) -> Endpoint:
        """Loads the model, because its context depends on the memory that is free at that moment."""
        described = self.ask(f"/v1/models/{quote(model, safe='')}")
        name, capabilities = described["id"], frozenset(described["capabilities"])
        if "tools" not in capabilities:
            raise UnsupportedError(f"{name} cannot call tools, which an agent needs. See `gemmule recommend`.")
        self.ask("/api/generate", {"model": name, "stream": False}, seconds=None)
        context = self.ask("/api/show", {"model": name})["model_info"][f"{described['family']}.context_length"]
        host = urlsplit(self.url).hostname if self.is_local else None
        return Endpoint(self.url, self.key, name, context, capabilities, host)


@contextmanager
def serving(model: str, host: str | None, load_options: Mapping[str, Any]) -> Iterator[Endpoint]:
    """`load_options` are those that the user gave. A running server can honour only a shorter context."""
    context = load_options.get("context")
    others = [f"--{name}" for name in load_options if name != "context"]
    if host is not None:
        if others:
            raise OptionError(f"{others[0]} cannot change a server that is already running. Leave it or --host out.")
        found = _named(host).endpoint(model)
        if context and context > found.context:
            raise OptionError(f"{found.url} has a context of {found.context} tokens, which is less than {context}.")
        yield replace(found, context=context or found.context)
        return
    model = absolute_if_found(model)
    for record in [] if others else running_servers():
        with suppress(_NoSuchModelError, StateError):
            found = _Server(record.url, record.key).endpoint(model)
            if found.context >= (context or 0):
                break
    else:
        with _private(model, load_options) as server:
            yield server.endpoint(server.ask("/v1/models")["data"][0]["id"])
        return
    yield replace(found, context=context or found.context)


def _named(text: str) -> _Server:
    url = Client.at(text, None).url
    is_local = is_loopback(urlsplit(url).hostname or "")
    server = _Server(url, os.environ.get("GEMMULE_API_KEY", "").strip() or "unused", is_local)
    with suppress(_NoSuchModelError):
        if "gemmule" in server.ask("/api/version"):
            return server
    raise StateError(f"The server at {url} is not gemmule. Check --host.")


@contextmanager
def _private(model: str, load_options: Mapping[str, Any]) -> Iterator[_Server]:
    """It has a key of its own, and no record: nothing else may come to depend on a server that ends with the agent."""
    key = secrets.token_urlsafe(32)
    flags = [flag for name, value in load_options.items() for flag in flags_for(name, value)]
    command = [sys.executable, "-P", "-m", "gemmule.cli.launch.private_server", str(os.getpid())]
    note(f"Starting a server for {model}. It stops when the agent does.")
    process = subprocess.Popen(
        [*command, "serve", f"--host={address.DEFAULT_HOST}", "--port=0", *flags, "--", model],
        env=os.environ | {"GEMMULE_API_KEY": key, "GEMMULE_SERVERS": "off", "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        # The agent's Ctrl-C must not reach it.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    log = _Log(process)
    try:
        log.wait_for(lambda: bool(log.url))
        server = _Server(log.url, key)
        log.wait_for(lambda: _is_healthy(server))
        log.is_shown = False  # the agent has the terminal
        yield server
        if process.poll() is not None:
            note(f"The server stopped before the agent did. {log.last_line()}")
    finally:
        process.terminate()  # it may still be writing the agent's instructions to the prompt cache
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()
        process.wait()


def _is_healthy(server: _Server) -> bool:
    with suppress(httpx2.HTTPError):
        return httpx2.get(f"{server.url}/health", trust_env=False).is_success
    return False


class _Log:
    """Reads the server's log, and shows its notes, such as the progress of a download."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.url = ""
        self.is_shown = True
        self._process = process
        self._last = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in filter(None, map(str.strip, lines)):
                if not self.url and (found := re.search(r" Serving .* at (http://\S+)$", line)):
                    self.url = found[1]
                elif self.is_shown and not re.match(r"error: |\d{4}-", line):
                    note(line)
                self._last = line

    def last_line(self) -> str:
        """Once the server has ended."""
        self._reader.join(2)
        return self._last.removeprefix("error: ")

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._process.poll() is not None:
                raise GemmuleError(f"The server could not start. {self.last_line()}")
            time.sleep(0.1)
