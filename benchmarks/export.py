"""The time and memory of LiteRT exports without the check, until the file is on disk. For Linux.

python benchmarks/export.py MODEL SCRATCH
"""

import argparse
import tempfile
from pathlib import Path

from common import GEMMULE
from convert import measure

import gemmule

EXPORTS = [("m.tflite", "int8"), ("m.tflite", "int4"), ("m.litertlm", "int8")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("scratch", type=Path)
    arguments = parser.parse_args()
    weights, shapes = gemmule.inspect(arguments.model).parameters, ("--prefill", 128, "--prefill", 1024, "--no-check")
    print("| Output | GB | Seconds | Million weights/s | Peak MB |\n|---|---|---|---|---|")
    for name, quantize in EXPORTS:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            out = Path(scratch) / name
            seconds, peak = measure(*GEMMULE, "convert", arguments.model, out, "--quantize", quantize, *shapes)
            figures = (
                f"{out.stat().st_size / 1e9:.2f} | {seconds:.1f} | {weights / seconds / 1e6:.0f} | {peak / 1e6:.0f}"
            )
        print(f"| {out.suffix} {quantize} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
