"""Quantized weights on a PyTorch device against our own bfloat16 there, and against llama.cpp on the same file.

    python benchmarks/torch_quantized.py FOLDER --device torch:cuda [--llama-bench PATH] [--gguf FILE ...]

A FOLDER that does not exist gets 7 GB of random weights at Gemma 2 2B's shapes. The aims for that model are 1.5 times
bfloat16's decode, and 0.8 times its prefill.
"""

import json
import random
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from common import Measures, output_of, parser_for, report
from torch_backend import seconds, write_random

import gemmule

# llama.cpp wants a vocabulary. Converting pads this one to the model's size.
TOKENIZER = Path(__file__).parents[1] / "tests" / "data" / "sbs" / "tiny-gemma3" / "hf" / "tokenizer.model"
REPEATS = 3  # in a round, of which the median counts: llama-bench's first also captures its graphs
Rates = dict[str, float]


def measure_name(prompt: int, answer: int) -> str:
    return f"prefill of {prompt}, tokens/s" if prompt else f"decode of {answer}, tokens/s"


def our_rates(model: gemmule.Model, prompts: list[int], answer: int) -> Rates:
    def once(prompt_tokens: int, max_tokens: int) -> float:
        ids = random.choices(range(model.vocabulary_size), k=prompt_tokens)
        work = partial(model.generate, ids, max_tokens=max_tokens, temperature=0, ignore_eos=True, speculate=False)
        return max(prompt_tokens, max_tokens) / seconds(work)

    sizes = {measure_name(count, 0): (count, 1) for count in prompts} | {measure_name(0, answer): (1, answer)}
    return {name: statistics.median(once(*size) for _ in range(REPEATS)) for name, size in sizes.items()}


def llama_rates(program: Path, file: Path, prompts: list[int], answer: int) -> Rates:
    """With flash attention, and steps as long as ours."""
    sizes = ("-p", ",".join(map(str, prompts)), "-n", answer, "-r", REPEATS, "-ub", 2048)
    tests = json.loads(output_of(program, "-m", file, "-ngl", 99, "-fa", 1, *sizes, "-o", "json"))
    return {measure_name(test["n_prompt"], test["n_gen"]): statistics.median(test["samples_ts"]) for test in tests}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="torch:cuda")
    parser.add_argument("--llama-bench", type=Path, help="of a build for the same device")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="more files to race llama.cpp on")
    parser.add_argument("--prompts", type=int, nargs="+", default=[128, 512, 4096])
    parser.add_argument("--tokens", type=int, default=128, help="of the answer")
    arguments = parser.parse_args()
    if arguments.gguf and not arguments.llama_bench:
        parser.error("--gguf needs --llama-bench")
    folder, sizes = arguments.folder, (arguments.prompts, arguments.tokens)
    if not folder.exists():
        write_random(folder, torch.device(arguments.device.removeprefix("torch:")))
        shutil.copy(TOKENIZER, folder)
    file = folder.with_name(f"{folder.name}-q4_0.gguf")
    if not file.exists():
        gemmule.convert(folder, file, quantize="q4_0")
    weight_bytes = gemmule.inspect(file, device=arguments.device).weight_bytes
    report("Q4_0", lambda: {"weights against the file, MB": (weight_bytes / 1e6, file.stat().st_size / 1e6)}, 1)

    def warm(source: Path) -> gemmule.Model:
        context = max(*arguments.prompts, arguments.tokens) + 32
        model = gemmule.load(source, device=arguments.device, threads=arguments.threads, context=context)
        our_rates(model, *sizes)  # compiles kernels and captures graphs
        return model

    def race(subject: str, model: gemmule.Model, their_rates: Callable[[], Rates]) -> None:
        def one_round() -> Measures:
            ours, theirs = our_rates(model, *sizes), their_rates()
            return {name: (ours[name], theirs[name]) for name in ours}

        report(subject, one_round, arguments.rounds)

    with warm(file) as packed, warm(folder) as plain:
        race("Q4_0 against bfloat16", packed, partial(our_rates, plain, *sizes))
    for each in (file, *arguments.gguf) if arguments.llama_bench else ():
        with warm(each) as model:
            race(f"{each.name} against llama.cpp", model, partial(llama_rates, arguments.llama_bench, each, *sizes))


if __name__ == "__main__":
    main()
