"""Decoding real text with the output head screened, against reading it whole, and against llama.cpp if it is named.

python benchmarks/head.py MODEL [--llama-bench PATH/llama-bench]

It needs real weights. The tokens must be the same both ways.
"""

import json
from pathlib import Path
from unittest import mock

from common import Measures, output_of, parser_for, report

import gemmule
from gemmule.backends.cpu import backend

PROMPTS = ("The history of the printing press", "def merge_sort(items):", "Die Stadt liegt am", "Dear Ms Okafor,")
SAMPLERS = {"greedy": {"temperature": 0}, "top 64": {"temperature": 1, "top_k": 64, "top_p": 0.95, "seed": 0}}
TOKENS = 64


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-bench", type=Path)
    arguments = parser.parse_args()
    for name, sampler in SAMPLERS.items():
        screened = gemmule.load(arguments.model, threads=arguments.threads)
        with mock.patch.object(backend, "may_pay", lambda *_: False):
            whole = gemmule.load(arguments.model, threads=arguments.threads)
        options = {"max_tokens": TOKENS + 1, "ignore_eos": True, "speculate": False, **sampler}
        screened.generate("Once upon a time", **options)  # the screen is designed for this other text

        def one_round(models: tuple = (screened, whole), options: dict = options) -> Measures:
            answers = [[model.generate(prompt, **options) for model in models] for prompt in PROMPTS]
            if any(one.tokens != other.tokens for one, other in answers):
                raise SystemExit("The screen changed an answer.")
            ours, plain = (
                len(side) * TOKENS / sum(each.decode_seconds for each in side) for side in zip(*answers, strict=True)
            )
            measures = {"against the whole head, tokens/s": (ours, plain)}
            if arguments.llama_bench:
                sizes = ("-p", 0, "-n", TOKENS, "-r", len(PROMPTS), "-t", arguments.threads)
                (theirs,) = json.loads(output_of(arguments.llama_bench, "-m", arguments.model, *sizes, "-o", "json"))
                measures["against llama.cpp, tokens/s"] = (ours, theirs["avg_ts"])
            return measures

        report(name, one_round, arguments.rounds)


if __name__ == "__main__":
    main()
