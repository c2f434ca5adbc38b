"""The memory that a second name adds to a server that has its base loaded.

python benchmarks/named_models.py MODEL.gguf     # a Gemma 1, 2 or 3

Each name is created once the base has answered, and then answers at the same length. The figure is the server's
resident size. The adapters have random weights, in float32, as PEFT saves them.
"""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import ollama
import psutil
from common import GEMMULE, parser_for
from safetensors.numpy import save_file

import gemmule

ATTENTION = {"query": "self_attn.q_proj", "value": "self_attn.v_proj"}
EVERY = ATTENTION | {"key": "self_attn.k_proj", "attention_out": "self_attn.o_proj"}
EVERY |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
NAMES = {
    "A system prompt and parameters": None,
    "A LoRA of rank 8 on queries and values, PEFT's default": (8, ATTENTION),
    "A LoRA of rank 16 on every matrix": (16, EVERY),
}
# Long enough to touch all of a step's buffers, and for the head's screen to be built.
PROMPT = "Tell me of the sea and of the hills. " * 30
OPTIONS = {"num_predict": 64, "temperature": 0, "ignore_eos": True, "speculate": False}


def write_adapter(folder: Path, info: gemmule.ModelInfo, rank: int, modules: dict[str, str]) -> int:
    random = np.random.default_rng(0)
    tensors = {}
    for tensor in info.tensors:
        match = re.fullmatch(r"layers\.(\d+)\.(\w+)", tensor.name)
        if match and match[2] in modules:
            module = f"base_model.model.model.layers.{match[1]}.{modules[match[2]]}"
            for side, shape in (("A", (rank, tensor.shape[1])), ("B", (tensor.shape[0], rank))):
                tensors[f"{module}.lora_{side}.weight"] = random.normal(0, 0.01, shape).astype(np.float32)
    assert len(tensors) == 2 * len(modules) * info.layers
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return sum(each.nbytes for each in tensors.values())


def measure(command: list[str], environment: dict[str, str], adapter: Path | None) -> tuple[int, int]:
    """The resident size with the base alone, and with the second name too."""
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            client = ollama.Client(server.stderr.readline().split()[-1], trust_env=False)
            resident = psutil.Process(server.pid).memory_info
            client.generate("base", PROMPT, options=OPTIONS)
            alone = resident().rss
            blobs = {path.name: client.create_blob(path) for path in adapter.iterdir()} if adapter else None
            client.create("second", from_="base", system="Be brief.", parameters={"top_k": 5}, adapters=blobs)
            client.generate("second", PROMPT, options=OPTIONS)
            assert len(client.ps().models) == 2
            both = resident().rss
            client.delete("second")
            return alone, both
        finally:
            server.terminate()


def main() -> None:
    parser = parser_for(__doc__, rounds=1)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    info = gemmule.inspect(arguments.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stores = {"GEMMULE_MODELS": str(folder / "store"), "OLLAMA_MODELS": str(folder / "none")}
        environment = os.environ | stores | {"GEMMULE_REGISTRY": "off"}
        (folder / "Modelfile").write_text(f"FROM {arguments.model.absolute()}")
        subprocess.run([*GEMMULE, "create", "base", "-f", name], env=environment, check=True, capture_output=True)
        command = [*GEMMULE, "serve", "--host", "127.0.0.1", "--port", "0", "--threads", str(arguments.threads)]
        print("| The second name has | Its adapter, MB | The base, MB | Added, MB | Added |")
        for number, (title, lora) in enumerate(NAMES.items()):
            adapter = folder / f"adapter{number}" if lora else None
            own = write_adapter(adapter, info, *lora) if lora else 0
            for _ in range(arguments.rounds):
                alone, both = measure(command, environment, adapter)
                sizes = " | ".join(f"{size / 1e6:.1f}" for size in (own, alone, both - alone))
                print(f"| {title} | {sizes} | {both / alone - 1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
