"""Ollama's own program, and stores that are laid out like its own."""

import hashlib
import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def add_to_store(store, name, config=None, **layers):
    """`name` is host/namespace/model/tag. Gives the manifest's path."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)

    def blob(media_type, content):
        digest = hashlib.sha256(content).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {"mediaType": media_type, "digest": f"sha256:{digest}"}

    listed = [blob(f"application/vnd.ollama.image.{kind}", content) for kind, content in layers.items()]
    manifest = {"schemaVersion": 2, "layers": listed}
    if config:
        manifest["config"] = blob("application/vnd.docker.container.image.v1+json", json.dumps(config).encode())
    path = store / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


@dataclass
class Ollama:
    program: str
    environment: dict

    @property
    def store(self):
        return self.environment["OLLAMA_MODELS"]

    def create(self, name, source, *lines):
        modelfile = Path(self.environment["HOME"]) / "Modelfile"
        modelfile.write_text("\n".join([f"FROM {source}", *lines]))
        command = [self.program, "create", name, "-f", modelfile]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr[-500:]
        return f"ollama:{name}"

    def prompt(self, name, messages, **options):
        """The text that it would give the model."""
        body = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True, **options}
        url = f"http://{self.environment['OLLAMA_HOST']}/api/chat"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, json.dumps(body).encode(), timeout=120) as reply:
            return json.load(reply)["_debug_info"]["rendered_template"]


@contextmanager
def serving(program, home):
    """On loopback, with a store of its own, and with its cloud turned off."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    environment = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "store"),
        "OLLAMA_HOST": "{}:{}".format(*address),
        "OLLAMA_NO_CLOUD": "1",
    }
    with (
        (home / "log").open("w") as log,
        subprocess.Popen([program, "serve"], env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while not _listens(address):
                assert server.poll() is None, (home / "log").read_text()
                time.sleep(0.05)
            yield Ollama(program, environment)
        finally:
            server.terminate()


def _listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
