"""Run gemmule and its peers in turn, on the same files and threads, and print the median ratios.

    python benchmarks/against_llama_cpp.py --llama-bench PATH --ik-llama-bench PATH MODEL.gguf [MODEL.gguf ...]

Both name a llama-bench that was built for this CPU, and either may be left out. --start-up needs llama-completion
beside llama.cpp's.
"""

import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from common import GEMMULE, Measures, output_of, parser_for, report

PROMPT = "The capital of France is"
PEER_FLAGS = {"llama.cpp": ("--no-warmup",), "ik_llama.cpp": ("-w", 0, "-rtr", 1)}  # -rtr repacks its weights


def seconds_to_first_output(*command: object, **environment: str) -> float:
    start = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(part) for part in command], env=os.environ | environment, **pipes) as process:
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode or not first:
        raise SystemExit(f"{command[0]} gave no output")
    return seconds


def rates(model: Path, peers: dict[str, Path], threads: int, depth: int) -> Measures:
    ours = json.loads(
        output_of(*GEMMULE, "bench", model, "--threads", threads, "--depth", depth, "--runs", 1, "--json")
    )
    measures = {}
    for name, program in peers.items():
        # A warm-up repeats the whole prompt. A short test before the real ones does the same for less.
        sizes = ("-p", 512 if depth else "32,512", "-n", 64, "-r", 1, *(("-d", depth) if depth else ()))
        output = output_of(program, "-m", model, "-t", threads, *sizes, *PEER_FLAGS[name], "-o", "json")
        *_, prefill, decode = json.loads(output)
        measures[f"prefill against {name}, tokens/s"] = (ours["prefill_tokens_per_second"], prefill["avg_ts"])
        measures[f"decode against {name}, tokens/s"] = (ours["decode_tokens_per_second"], decode["avg_ts"])
    read = ours["decode_tokens_per_second"] * ours["token_bytes"]
    return measures | {
        "decode against read bandwidth, GB/s": (read / 1e9, ours["read_bytes_per_second"] / 1e9),
        "peak memory against weights, MB": (ours["peak_memory_bytes"] / 1e6, ours["weight_bytes"] / 1e6),
    }


def our_start(model: Path, threads: int, **environment: str) -> float:
    options = ("--raw", PROMPT, "--max-tokens", 4, "--threads", threads)
    return seconds_to_first_output(*GEMMULE, "run", model, *options, **environment)


def warm_start_up(model: Path, llama_bench: Path, threads: int) -> tuple[float, float]:
    """Ours, and llama.cpp's."""
    options = ("-p", PROMPT, "-n", 4, "-t", threads, "-no-cnv", "--no-warmup", "--no-display-prompt", "-c", 512)
    other = seconds_to_first_output(llama_bench.with_name("llama-completion"), "-m", model, *options)
    return our_start(model, threads), other


def start_up(model: Path, llama_bench: Path, threads: int) -> Measures:
    warm, other = warm_start_up(model, llama_bench, threads)
    with tempfile.TemporaryDirectory() as empty:
        cold = our_start(model, threads, GEMMULE_CACHE=empty)
    return {"start to first token, s": (warm, other), "with no compiled kernels, against with, s": (cold, warm)}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--ik-llama-bench", type=Path)
    parser.add_argument("--depth", type=int, default=0, help="tokens that are already in the context")
    parser.add_argument("--start-up", action="store_true", help="measure that instead")
    arguments = parser.parse_args()
    programs = zip(PEER_FLAGS, (arguments.llama_bench, arguments.ik_llama_bench), strict=True)
    peers = {name: program for name, program in programs if program}
    if not (arguments.llama_bench if arguments.start_up else peers):
        parser.error("name a peer with --llama-bench")
    if arguments.depth and arguments.ik_llama_bench:
        parser.error("ik_llama.cpp's llama-bench has no --depth")
    if arguments.start_up:
        measure = partial(start_up, llama_bench=arguments.llama_bench, threads=arguments.threads)
    else:
        measure = partial(rates, peers=peers, threads=arguments.threads, depth=arguments.depth)
    for model in arguments.models:
        output_of(*GEMMULE, "run", model, "--raw", PROMPT, "--max-tokens", 1)  # warms the kernel and file caches
        report(model.name, partial(measure, model), arguments.rounds)


if __name__ == "__main__":
    main()
