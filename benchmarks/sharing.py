"""Throughput with more threads than cores and beside busy processes, against alone; and CPU time when idle.

python benchmarks/sharing.py MODEL
"""

import contextlib
import random
import subprocess
import sys
import time
from collections.abc import Iterator

from common import Measures, parser_for, report

import gemmule


def rates(model: gemmule.Model) -> tuple[float, float]:
    answer = model.generate(random.sample(range(1000, 30000), 256), max_tokens=49, ignore_eos=True, speculate=False)
    return 256 / answer.prefill_seconds, 48 / answer.decode_seconds


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def main() -> None:
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("model")
    arguments = parser.parse_args()
    threads = arguments.threads
    usual, crowded = (gemmule.load(arguments.model, threads=count) for count in (threads, 4 * threads))
    cases = {
        f"{4 * threads} threads": (crowded, 0),
        "1 busy process": (usual, 1),
        f"{threads} busy processes": (usual, threads),
    }

    def one_round() -> Measures:
        alone, measures = rates(usual), {}
        for name, (model, busy) in cases.items():
            with busy_processes(busy):
                for phase, rate, reference in zip(("prefill", "decode"), rates(model), alone, strict=True):
                    measures[f"{name}, {phase}, tokens/s"] = (rate, reference)
        return measures

    report(arguments.model, one_round, arguments.rounds)
    time.sleep(0.5)
    before = time.process_time()
    time.sleep(3)
    print(f"Idle for 3 s: {1000 * (time.process_time() - before):.1f} ms of CPU time")


if __name__ == "__main__":
    main()
