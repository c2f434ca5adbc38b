"""Decode and start-up in each GGUF type, against llama.cpp. Every matrix of a model gets random blocks of that type.

python benchmarks/number_types.py MODEL.gguf SCRATCH --llama-bench PATH [--types Q2_K TQ1_0 ...]
"""

import json
import sys
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from against_llama_cpp import PROMPT, warm_start_up
from common import GEMMULE, Measures, output_of, parser_for, report

from gemmule.codecs.formats import FORMATS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.ggufs import random_rows

POOL_BLOCKS, TOKENS = 4096, 24


def write_as(source: gguf.GGUFReader, name: str, path: Path) -> None:
    random = np.random.default_rng(0)
    block_values = FORMATS[name.lower()].block_values
    pool, _ = random_rows(name.lower(), POOL_BLOCKS, block_values, random, spread=0.02)
    writer = gguf.GGUFWriter(path, source.fields["general.architecture"].contents())
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in source.tensors:
        if len(tensor.shape) == 1:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        blocks = pool[random.integers(0, POOL_BLOCKS, tensor.n_elements // block_values)]
        writer.add_tensor(tensor.name, blocks.reshape(tensor.shape[1], -1), raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measured(model: Path, llama_bench: Path, threads: int) -> Measures:
    sizes = ("--prefill", 2, "--decode", TOKENS, "--runs", 1)
    ours = json.loads(output_of(*GEMMULE, "bench", model, "--threads", threads, *sizes, "--json"))
    sizes = ("-p", 0, "-n", TOKENS, "-r", 1)
    (theirs,) = json.loads(output_of(llama_bench, "-m", model, "-t", threads, *sizes, "-o", "json"))
    return {
        "decode, tokens/s": (ours["decode_tokens_per_second"], theirs["avg_ts"]),
        "start to first token, s": warm_start_up(model, llama_bench, threads),
    }


def main() -> None:
    parser = parser_for(__doc__, rounds=1)
    parser.add_argument("model", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--types", nargs="+", default=[k.upper() for k, v in FORMATS.items() if v.block_values > 1])
    arguments = parser.parse_args()
    source = gguf.GGUFReader(arguments.model)
    for name in arguments.types:
        path = arguments.scratch / f"random-{name}.gguf"
        write_as(source, name, path)
        output_of(*GEMMULE, "run", path, "--raw", PROMPT, "--max-tokens", 1)  # warms the kernel and file caches
        report(name, partial(measured, path, arguments.llama_bench, arguments.threads), arguments.rounds)
        path.unlink()


if __name__ == "__main__":
    main()
