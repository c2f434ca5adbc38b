"""The time and memory of conversions, beside a plain copy of the source. For Linux.

    python benchmarks/convert.py FOLDER SCRATCH [--tokenizer tokenizer.model]

FOLDER is a Hugging Face folder in bfloat16 with one weights file, such as the one that paligemma.py writes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gemmule

CONVERSIONS = [("m.sbs", None), ("m.gguf", None), ("m", None), ("m.sbs", "sfp"), ("m.gguf", "q8_0"), ("m.gguf", "q4_0")]


def measure(*command: object) -> tuple[float, int]:
    """Seconds until the output is on disk, and peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    os.sync()
    if status:
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--tokenizer", type=Path)
    arguments = parser.parse_args()
    weights, source = gemmule.inspect(arguments.folder).parameters, arguments.folder / "model.safetensors"
    with source.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        shutil.copyfileobj(file, nowhere)  # both sides start with the source in the file cache

    print("| Output | Seconds | Against cp and sync | Million weights/s | Peak MB |\n|---|---|---|---|---|")
    for name, quantize in CONVERSIONS:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            copy = None if quantize else measure("cp", "--reflink=never", source, Path(scratch) / "copy")[0]
            (Path(scratch) / "copy").unlink(missing_ok=True)
            options = [
                *(["--quantize", quantize] * bool(quantize)),
                *(["--tokenizer", arguments.tokenizer] * bool(arguments.tokenizer)),
            ]
            seconds, peak = measure(
                sys.executable, "-m", "gemmule", "convert", arguments.folder, Path(scratch) / name, *options
            )
        ratio, rate = f"{seconds / copy:.2f}" if copy else "", weights / seconds / 1e6
        print(
            f"| {name} {quantize or 'as stored'} | {seconds:.1f} | {ratio} | {rate:.0f} | {peak / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
