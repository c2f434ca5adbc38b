"""Small files for a model store, and its commands."""

import json

import numpy as np
from safetensors.numpy import save_file
from typer.testing import CliRunner

from gemmule.cli import app
from helpers import FIXTURE


def cli(*arguments):
    """In this process, which is far quicker. Errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def listed():
    return {each["name"]: each for each in json.loads(cli("list", "--json").stdout)}


def write_adapter(folder, seed, base=None):
    """A LoRA for the fixture's values and MLPs, as PEFT saves one."""
    config = json.loads((FIXTURE / "config.json").read_text())
    hidden = config["hidden_size"]
    shapes = {
        "self_attn.v_proj": (config["num_key_value_heads"] * config["head_dim"], hidden),
        "mlp.down_proj": (hidden, config["intermediate_size"]),
    }
    random = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight": random.normal(0, 0.3, shape).astype("f4")
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in shapes.items()
        for side, shape in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": base}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def state_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}
