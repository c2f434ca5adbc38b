"""What new schemas cost a server, and its other clients. Each round starts a new server.

python benchmarks/schemas.py MODEL
"""

import itertools
import json
import re
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import psutil
from common import GEMMULE, parser_for
from server import arrivals, random_prompt

CLIENTS, SAMPLES = 64, 30
SLOW = {"allOf": [{"type": "string", "pattern": f"a{index}"} for index in range(900)]}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_numbers = itertools.count()


def new_schema() -> dict[str, Any]:
    properties = {
        f"name{next(_numbers)}": {"type": "string", "maxLength": 80},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "role": {"enum": ["admin", "member", "guest"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "born": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    }
    return {"type": "object", "properties": properties, "required": list(properties)}


def seconds(url: str, body: dict[str, Any] | None = None) -> float:
    began = time.perf_counter()
    with OPENER.open(url, json.dumps(body).encode() if body else None) as response:
        response.read()
    return time.perf_counter() - began


def one_token(url: str, schema: dict[str, Any] | None = None) -> float:
    body = {"prompt": "A person:", "max_tokens": 1, "temperature": 0}
    return seconds(f"{url}/v1/completions", body | ({"json_schema": schema} if schema else {}))


def during(work: list[Future[Any]], measure: Callable[[], Any]) -> list[Any]:
    found = [measure()]
    while not all(each.done() for each in work):
        time.sleep(0.01)
        found.append(measure())
    return found


def first_schema(url: str, server: psutil.Process, clients: ThreadPoolExecutor) -> dict[str, float]:
    before = server.memory_info().rss
    first = clients.submit(one_token, url, new_schema())
    waits, sizes = zip(*during([first], lambda: (seconds(f"{url}/health"), server.memory_info().rss)), strict=True)
    return {
        "The first schema, s": first.result(),
        "Longest wait for /health meanwhile, s": max(waits),
        "Memory that it adds at the peak, MB": (max(sizes) - before) / 1e6,
        "Memory that it keeps, MB": (server.memory_info().rss - before) / 1e6,
        "Memory of the trial process, MB": sum(each.memory_info().rss for each in server.children()) / 1e6,
    }


def first_beside_stream(url: str, _: psutil.Process, clients: ThreadPoolExecutor) -> dict[str, float]:
    first: list[Future[float]] = []
    times = arrivals(url, random_prompt(), 200, lambda: first.append(clients.submit(one_token, url, new_schema())))
    if not first[0].done():
        raise SystemExit("the stream ended before the schema")
    first[0].result()
    return {"Longest pause of a stream during the first schema, s": max(b - a for a, b in pairwise(times))}


def later_schemas(url: str, _: psutil.Process, clients: ThreadPoolExecutor) -> dict[str, float]:
    added = statistics.median(one_token(url, new_schema()) - one_token(url) for _ in range(SAMPLES))
    crowd = [clients.submit(one_token, url, new_schema()) for _ in range(CLIENTS)]
    plain = during(crowd, lambda: one_token(url))
    slow = clients.submit(one_token, url, SLOW)
    quick = [one_token(url, new_schema()) for _ in range(SAMPLES)]
    if slow.done() or not isinstance(slow.exception(), urllib.error.HTTPError):
        raise SystemExit("the slow schema was not slow")
    return {
        "A new schema adds, median, ms": 1000 * added,
        f"{CLIENTS} distinct schemas at once, s": max(each.result() for each in crowd),
        "Longest wait of a plain request beside them, s": max(plain),
        "Longest wait of a new schema beside one that is too slow, s": max(quick),
    }


def on_new_server(command: list[str], *parts: Callable[..., dict[str, float]]) -> dict[str, float]:
    figures: dict[str, float] = {}
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(CLIENTS + 1) as clients,
    ):
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            clients.submit(server.stderr.read)  # or its log would fill the pipe
            for _ in range(3):
                one_token(url)
            for part in parts:
                figures |= part(url, psutil.Process(server.pid), clients)
        finally:
            server.terminate()
    return figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    arguments = parser.parse_args()
    command = [*GEMMULE, "serve", arguments.model, "--port", "0", "--threads", str(arguments.threads)]
    rounds = [
        on_new_server(command, first_beside_stream) | on_new_server(command, first_schema, later_schemas)
        for _ in range(arguments.rounds)
    ]
    for name in rounds[0]:
        values = [each[name] for each in rounds]
        print(f"| {name} | {statistics.median(values):.3g} | {min(values):.3g} to {max(values):.3g} |")


if __name__ == "__main__":
    main()
