"""A registry on loopback that answers as Ollama's does: blobs come after a redirect, and take ranges."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.manifests, self.blobs = {}, {}
        self.downloads = []  # the digest and the first byte of each that was asked for to its end
        self.takes_ranges = True
        self.halfway = None  # called in the middle of a large download, which breaks off if it returns true
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, **layers):
        """`name` is namespace/model/tag."""

        def listed(media_type, content):
            self.blobs[digest_of(content)] = content
            return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}

        self.manifests[name] = json.dumps(
            {
                "schemaVersion": 2,
                "config": listed("application/vnd.docker.container.image.v1+json", b'{"model_format": "gguf"}'),
                "layers": [listed(f"application/vnd.ollama.image.{kind}", data) for kind, data in layers.items()],
            }
        ).encode()

    def starts_of(self, content):
        return [start for digest, start in self.downloads if digest == digest_of(content)]

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server
        if match := re.fullmatch(r"/v2/(.+)/manifests/(.+)", self.path):
            content = registry.manifests.get(f"{match[1]}/{match[2]}")
            return self._reply(200 if content else 404, content or b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}')
        digest = self.path.rpartition("/")[2]
        if self.path.startswith("/v2/"):
            return self._reply(307, b"", Location=f"/storage/{digest}")
        if digest not in registry.blobs:
            return self._reply(404, b"")
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        is_partial = registry.takes_ranges and "Range" in self.headers
        start = int(span[1]) if is_partial else 0
        content = registry.blobs[digest][start : int(span[2]) + 1 if is_partial and span[2] else None]
        if not span[2]:
            registry.downloads.append((digest, start))
        return self._reply(206 if is_partial else 200, content, may_break=not span[2] and len(content) > 10_000)

    def _reply(self, status, body, may_break=False, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        if not (may_break and self.server.halfway and self.server.halfway()):
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass
