"""A server under load, and the photos that it is sent. For Linux, whose /proc has a process's peak."""

import base64
import functools
import io
import json
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from common import GEMMULE
from PIL import Image


@dataclass
class Served:
    pid: int
    log: Path
    http: httpx2.Client

    def megabytes(self, field: str = "VmHWM") -> float:
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) * 1024 / 1e6

    def timed(self, path: str, body: Any = None) -> tuple[httpx2.Response, float]:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        began = time.perf_counter()
        response = self.http.get(path) if body is None else self.http.post(path, content=content)
        return response, time.perf_counter() - began

    @contextmanager
    def unread(self, path: str, body: Any) -> Iterator[None]:
        """The client leaves at the end of the block."""
        content = json.dumps(body)
        with socket.create_connection((self.http.base_url.host, self.http.base_url.port)) as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
            connection.sendall((head + content).encode())
            yield


@contextmanager
def serving(*arguments: object) -> Iterator[Served]:
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        with subprocess.Popen([*GEMMULE, "serve", *map(str, arguments), "--port", "0"], stderr=file) as process:
            try:
                while " Loaded " not in log.read_text():
                    if process.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.1)
                url = re.search(r"http://\S+", log.read_text())[0]
                with httpx2.Client(base_url=url, timeout=600, trust_env=False) as http:
                    yield Served(process.pid, log, http)
            finally:
                process.terminate()


@functools.cache
def photo(seed: int, size: tuple[int, int] = (4000, 3000), quality: int = 90, form: str = "JPEG") -> bytes:
    """Patches of colour with a grain, which at quality 90 is about as large as a phone's."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(20, 236, (6, 8, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    grain = random.integers(0, 16, (size[1], size[0], 1), np.uint8)
    Image.fromarray(np.minimum(patches, 239) + grain).save(
        file := io.BytesIO(), form, quality=quality, compress_level=1
    )
    return file.getvalue()


def about(photos: list[bytes], **options: Any) -> dict[str, Any]:
    urls = [f"data:image/jpeg;base64,{base64.b64encode(each).decode()}" for each in photos]
    parts = [*({"type": "image_url", "image_url": url} for url in urls), {"type": "text", "text": "What is this?"}]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 8, "temperature": 0, **options}
