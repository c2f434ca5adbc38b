"""Our small files against llama-quantize's: size, and mean KL divergence from the unquantized model on other text.

    python benchmarks/quantizing.py MODEL CALIBRATION.txt OTHER.txt SCRATCH --llama-quantize PATH/llama-quantize

llama-imatrix must lie beside it, and reads the same calibration text. Every file is run by gemmule in float32.
Files that are already in SCRATCH are used again.
"""

import argparse
import time
from pathlib import Path

from common import output_of

import gemmule
from gemmule.tools.text_comparison import compare_on_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name in ("calibration", "other", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--llama-quantize", type=Path, required=True)
    parser.add_argument("--mixes", nargs="+", default=["q3_k_m", "q4_k_m", "q5_k_m", "q6_k"])
    arguments = parser.parse_args()
    scratch, quantize = arguments.scratch, arguments.llama_quantize
    scratch.mkdir(exist_ok=True)
    exact, matrix = scratch / "f32.gguf", scratch / "imatrix.gguf"
    if not exact.exists():
        gemmule.convert(arguments.model, exact, quantize="f32")
    if not matrix.exists():
        reading = ("-m", exact, "-f", arguments.calibration, "-c", 512, "--no-ppl", "--process-output")
        output_of(quantize.with_name("llama-imatrix"), *reading, "-o", matrix)
    makers = {
        "llama-quantize": lambda mix, out: output_of(quantize, exact, out, mix),
        "gemmule": lambda mix, out: gemmule.convert(exact, out, quantize=mix),
        "llama-quantize-imatrix": lambda mix, out: output_of(quantize, "--imatrix", matrix, exact, out, mix),
        "gemmule-calibrated": lambda mix, out: gemmule.convert(
            exact, out, quantize=mix, calibration=arguments.calibration
        ),
    }
    print("| Mix | Made by | Bytes | Mean KL | Same top token | Seconds |")
    for mix in arguments.mixes:
        for maker, make in makers.items():
            out = scratch / f"{mix}-{maker}.gguf"
            seconds = ""
            if not out.exists():
                start = time.perf_counter()
                make(mix, out)
                seconds = f"{time.perf_counter() - start:.0f}"
            result = compare_on_text(out, exact, arguments.other, None, {"precision": "float32"})
            figures = f"{out.stat().st_size:,} | {result.mean_kl:.5f} | {result.top1_agreement:.1%} | {seconds}"
            print(f"| {mix} | {maker} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
