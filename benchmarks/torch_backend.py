"""The PyTorch backend against transformers' `generate`, on the same device, weights and number type.

python benchmarks/torch_backend.py FOLDER_OR_HUB_NAME [--device torch:cuda]
python benchmarks/torch_backend.py NEW_FOLDER --random-2b --device torch:cuda    # writes 5 GB there first
"""

import random
import time
from collections.abc import Callable

import torch
import transformers
from common import Measures, parser_for, report

import gemmule
from gemmule.backends.torch.device import has_bfloat16

# The lengths of the prompts. Every answer has the same length, which suits a padded batch best.
CASES = {"8 mixed requests": [12, 25, 40, 70, 110, 180, 300, 500], "1 short request": [16]}


def write_random(folder: str, device: torch.device) -> None:
    with device:
        transformers.AutoModelForCausalLM.from_config(
            transformers.Gemma2Config(), dtype=torch.bfloat16
        ).save_pretrained(folder)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="torch:cpu")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--random-2b", action="store_true", help="random weights at Gemma 2 2B's shapes")
    parser.add_argument("--long", type=int, help="also time a prompt of this length, and an answer after it")
    parser.add_argument("--quantize", help="our side's weights alone")
    parser.add_argument("--compile", action="store_true", help="give transformers a static cache, which it compiles")
    arguments = parser.parse_args()
    device = torch.device(arguments.device.removeprefix("torch:"))
    if arguments.random_2b:
        write_random(arguments.model, device)
    ours = gemmule.load(
        arguments.model, device=arguments.device, threads=arguments.threads, quantize=arguments.quantize
    )
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    theirs = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    cases = {name: (lengths, arguments.tokens) for name, lengths in CASES.items()}
    if length := arguments.long:
        cases |= {
            f"{length} tokens of prompt and {count} of answer": ([length], count) for count in (1, arguments.tokens)
        }

    def padded(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor([[0] * (max(map(len, prompts)) - len(each)) + each for each in prompts], device=device)
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        cache = {"cache_implementation": "static"} if arguments.compile else {"disable_compile": True}
        theirs.generate(ids, attention_mask=(ids != 0).long(), **options, **cache).cpu()

    def pair(lengths: list[int], count: int) -> tuple[float, float]:
        prompts = [random.choices(range(1000, 30000), k=length) for length in lengths]
        options = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "speculate": False}
        start, answers = time.perf_counter(), ours.generate_many(prompts, **options)
        elapsed = time.perf_counter() - start
        assert all(len(answer.tokens) == count for answer in answers), answers
        return elapsed, seconds(lambda: padded(prompts, count))

    for name, (lengths, count) in cases.items():
        for _ in range(2 if device.type == "cuda" else 0):  # compiles kernels and captures graphs, on both sides
            pair(lengths, count)

        def one_round(name: str = name, lengths: list[int] = lengths, count: int = count) -> Measures:
            return {f"{name}, s": pair(lengths, count)}

        report(f"{arguments.device}, {arguments.quantize or dtype} against {dtype}", one_round, arguments.rounds)


if __name__ == "__main__":
    main()
