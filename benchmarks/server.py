"""Decoding through HTTP: eight streams against llama-batched-bench, one against the library, and a long prompt's stall.

python benchmarks/server.py --llama-batched-bench PATH/llama-batched-bench MODEL.gguf
"""

import json
import random
import re
import subprocess
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from common import GEMMULE, Measures, output_of, parser_for, report

import gemmule
from gemmule.engine.scheduler import SHARED_STEP_TOKENS

STREAMS, PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 8, 16, 64, 768
# Random weights repeat themselves, which speculation would profit from.
OPTIONS = {"temperature": 0, "ignore_eos": True, "speculate": False}


def random_prompt(tokens: int = PROMPT_TOKENS) -> list[int]:
    return random.sample(range(1000, 30000), tokens)


def arrivals(url: str, prompt: list[int], tokens: int, on_first: Callable[[], object] = lambda: None) -> list[float]:
    """When each token came. A bias keeps the answer to tokens that have text, so that each is a chunk."""
    bias = dict.fromkeys(range(1000, 1010), 100)
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "stream": True, "logit_bias": bias, **OPTIONS})
    times = []
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"{url}/v1/completions", body.encode()
    ) as lines:
        for line in lines:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                if len(times) == 1:
                    on_first()
    if len(times) != tokens:
        raise SystemExit(f"{len(times)} chunks came for {tokens} tokens")
    return times


def total_rate(streams: list[list[float]]) -> float:
    """From the moment when every prompt has been read."""
    start = max(times[0] for times in streams)
    return sum(moment > start for times in streams for moment in times[1:]) / (max(map(max, streams)) - start)


def one_round(url: str, model: gemmule.Model, batched_bench: list[object]) -> Measures:
    with ThreadPoolExecutor(STREAMS) as clients:
        many = total_rate(list(clients.map(lambda _: arrivals(url, random_prompt(), NEW_TOKENS), range(STREAMS))))
        theirs = json.loads(re.search(r"\{.*\}", output_of(*batched_bench))[0])["speed_tg"]
        one = total_rate([arrivals(url, random_prompt(), NEW_TOKENS)])
        direct = model.generate(random_prompt(), max_tokens=NEW_TOKENS, **OPTIONS)
        long = random_prompt(LONG_PROMPT_TOKENS)
        interrupted = arrivals(url, random_prompt(), 24, lambda: clients.submit(arrivals, url, long, 1))
    chunk = model.generate(random_prompt(SHARED_STEP_TOKENS), max_tokens=1).prefill_seconds
    return {
        f"{STREAMS} streams against llama-batched-bench, tokens/s": (many, theirs),
        "one stream against the library, tokens/s": (one, (NEW_TOKENS - 1) / direct.decode_seconds),
        "longest pause beside a long prompt, against one chunk, s": (
            max(b - a for a, b in pairwise(interrupted)),
            chunk,
        ),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-batched-bench", required=True, type=Path)
    arguments = parser.parse_args()
    path, threads = arguments.model, arguments.threads
    batched_bench = [arguments.llama_batched_bench, "-m", path, "-t", threads, "-c", 2048, "--output-format", "jsonl"]
    batched_bench += ["-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", STREAMS]
    model = gemmule.load(path, threads=threads)
    command = [*GEMMULE, "serve", str(path), "--port", "0", "--threads", str(threads)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            arrivals(url, random_prompt(), 2)
            report(path.name, lambda: one_round(url, model, batched_bench), arguments.rounds)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
