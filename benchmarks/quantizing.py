"""Our small files against llama-quantize's: size, and mean KL divergence from the unquantized model on other text.

    python benchmarks/quantizing.py MODEL CALIBRATION.txt SCRATCH OTHER.txt ... --llama-quantize PATH/llama-quantize

llama-imatrix must lie beside it, and reads the same calibration text. Every file is run by gemmule in float32.
Files that are already in SCRATCH are used again.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import output_of

import gemmule
from gemmule.core.logits import kl_divergences
from gemmule.quantization.text import WINDOW, windows_of

MAKERS = ("llama-quantize", "gemmule", "llama-quantize-imatrix", "gemmule-calibrated")


def logits_of(path: Path, text: Path) -> Iterator[np.ndarray]:
    """As `verify --text-file` reads it."""
    with gemmule.load(path, precision="float32") as model:
        start = model.tokenize("")
        yield from map(model.logits, windows_of(model.tokenize(text.read_text())[len(start) :], start, WINDOW))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name in ("calibration", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("others", nargs="+", type=Path)
    parser.add_argument("--llama-quantize", type=Path, required=True)
    parser.add_argument("--mixes", nargs="+", default=["q3_k_m", "q4_k_m", "q5_k_m", "q6_k"])
    parser.add_argument("--makers", nargs="+", choices=MAKERS, default=MAKERS)
    arguments = parser.parse_args()
    scratch, quantize = arguments.scratch, arguments.llama_quantize
    scratch.mkdir(exist_ok=True)
    exact, matrix = scratch / "f32.gguf", scratch / "imatrix.gguf"
    if not exact.exists():
        gemmule.convert(arguments.model, exact, quantize="f32")
    if "llama-quantize-imatrix" in arguments.makers and not matrix.exists():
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
    references = {text: list(logits_of(exact, text)) for text in arguments.others}
    print("| Mix | Made by | Bytes | For each text: mean KL, and the same top token |")
    for mix in arguments.mixes:
        for maker in arguments.makers:
            out = scratch / f"{mix}-{maker}.gguf"
            if not out.exists():
                makers[maker](mix, out)
            cells = [mix, maker, f"{out.stat().st_size:,}"]
            for text, reference in references.items():
                pairs = list(zip(reference, logits_of(out, text), strict=True))
                divergence = np.concatenate([kl_divergences(p, q) for p, q in pairs]).mean()
                same = np.concatenate([p.argmax(axis=1) == q.argmax(axis=1) for p, q in pairs]).mean()
                cells.append(f"{divergence:.5f}, {same:.1%}")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
