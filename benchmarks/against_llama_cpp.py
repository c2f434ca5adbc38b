"""Run gemmule and llama.cpp in turn, on the same files and threads, and print the median ratios.

    python benchmarks/against_llama_cpp.py --llama-bench PATH/llama-bench MODEL.gguf [MODEL.gguf ...]

Build llama.cpp for this CPU. Start-up is compared too if llama-completion lies beside llama-bench.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from gemmule.machine import default_threads

GEMMULE = [sys.executable, "-m", "gemmule"]
PROMPT = "The capital of France is"


def output_of(*command: object) -> str:
    arguments = [str(part) for part in command]
    return subprocess.run(arguments, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout.decode(
        errors="replace"
    )


def seconds_to_first_output(*command: object) -> float:
    start = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(part) for part in command], **pipes) as process:
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode or not first:
        raise SystemExit(f"{command[0]} gave no output")
    return seconds


def one_round(model: Path, llama_bench: Path, threads: int) -> dict[str, tuple[float, float]]:
    """Each measure as (gemmule's, the other side's)."""
    ours = json.loads(output_of(*GEMMULE, "bench", model, "--threads", threads, "--runs", 1, "--json"))
    theirs = json.loads(output_of(llama_bench, "-m", model, "-t", threads, "-p", 512, "-n", 64, "-r", 1, "-o", "json"))
    cache = json.loads(output_of(*GEMMULE, "inspect", model, "--context", 513, "--json"))["cache_bytes"]
    measures = {
        "prefill, tokens/s": (ours["prefill_tokens_per_second"], theirs[0]["avg_ts"]),
        "decode, tokens/s": (ours["decode_tokens_per_second"], theirs[1]["avg_ts"]),
        "decode, GB/s (against read bandwidth)": (
            ours["decode_tokens_per_second"] * ours["weight_bytes"] / 1e9,
            ours["read_bytes_per_second"] / 1e9,
        ),
        "peak MB (against 1.1 x weights + cache + 400)": (
            ours["peak_memory_bytes"] / 1e6,
            (1.1 * ours["weight_bytes"] + cache) / 1e6 + 400,
        ),
    }
    if (completion := llama_bench.with_name("llama-completion")).exists():
        quickest = ("-no-cnv", "--no-warmup", "--no-display-prompt", "-c", 512)
        measures["start to first token, s"] = (
            seconds_to_first_output(*GEMMULE, "run", model, "--raw", PROMPT, "--max-tokens", 4, "--threads", threads),
            seconds_to_first_output(completion, "-m", model, "-p", PROMPT, "-n", 4, "-t", threads, *quickest),
        )
    return measures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", required=True, type=Path)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print("| File | Measure | gemmule | llama.cpp | Median ratio |\n|---|---|---|---|---|")
    for model in arguments.models:
        output_of(*GEMMULE, "run", model, "--raw", PROMPT, "--max-tokens", 1)  # warms the kernel and file caches
        rounds = defaultdict(list)
        for _ in range(arguments.rounds):
            for name, pair in one_round(model, arguments.llama_bench, arguments.threads).items():
                rounds[name].append(pair)
        for name, pairs in rounds.items():
            ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
            ratio = statistics.median(mine / other for mine, other in pairs)
            print(f"| {model.name} | {name} | {ours:.4g} | {theirs:.4g} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
