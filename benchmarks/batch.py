"""`gemmule batch` against a loop over `generate`, on short prompts; and how it grows with the rows.

    python benchmarks/batch.py MODEL [--rows 96]
    python benchmarks/batch.py SMALL_MODEL --growth --rows 2000

The command is timed whole, with its start and its load. The loop's model is loaded before its time starts.
"""

import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from common import GEMMULE, Measures, parser_for, report

import gemmule

WORDS = "good bad slow fast cheap dear quiet loud warm cold service food room staff view price street bed".split()  # noqa: SIM905


def prompts(count: int) -> list[str]:
    rng = random.Random(0)
    return [f"Classify: {' '.join(rng.choices(WORDS, k=8))}" for _ in range(count)]


def batch(model: str, rows: int, tokens: int, threads: int) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts(rows)))
        options = ("--raw", "--temperature", 0, "--max-tokens", tokens, "--ignore-eos", "--no-speculate")
        command, start = [*GEMMULE, "batch", model, data, out, *options, "--threads", threads], time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - start
        if status or len(out.read_bytes().splitlines()) != rows:
            raise SystemExit("the job failed")
    return seconds, usage.ru_maxrss / 1e3


def loop(source: str, rows: int, tokens: int, threads: int) -> float:
    with gemmule.load(source, threads=threads) as model:
        start = time.perf_counter()
        for prompt in prompts(rows):
            model.generate(prompt, temperature=0, max_tokens=tokens, ignore_eos=True, speculate=False)
        return time.perf_counter() - start


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--loop-rows", type=int, default=12, help="the loop's rate does not depend on them")
    parser.add_argument("--tokens", type=int, default=16, help="of each answer")
    parser.add_argument("--growth", action="store_true", help="measure that instead")
    arguments = parser.parse_args()
    model, rows, rest = arguments.model, arguments.rows, (arguments.tokens, arguments.threads)

    def rates() -> Measures:
        few = arguments.loop_rows
        return {"rows/s against a loop": (rows / batch(model, rows, *rest)[0], few / loop(model, few, *rest))}

    def growth() -> Measures:
        many, few = batch(model, 10 * rows, *rest), batch(model, rows, *rest)
        return {f"{10 * rows} rows against {rows}, {unit}": (many[i], few[i]) for i, unit in enumerate(("s", "MB"))}

    batch(model, 1, *rest)  # warms the kernel and file caches
    report(Path(model).name, growth if arguments.growth else rates, arguments.rounds)


if __name__ == "__main__":
    main()
