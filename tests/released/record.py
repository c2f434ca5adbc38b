"""Makes tests/data/b2ea77c. It runs on that commit's package and test helpers, and its output is never updated:

mkdir old && git archive b2ea77c | tar -x -C old
PYTHONPATH=old/src:old/tests:tests python -m released.record
mv old/tests/data/b2ea77c tests/data/
"""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
from helpers import adapters, gemma4, tiny, vision
from released.stored import FILES, FOLDER, PICTURE, observe
from released.surface import SURFACES

import gemmule

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2, "num_hidden_layers": 1}
LLAMA_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "


def build_sources():
    """In the working folder."""
    tiny.COMMON |= SMALL | {"num_key_value_heads": 1}
    gemma4.TEXT |= SMALL | {"global_head_dim": 32}
    vision.TOWER |= SMALL_TOWER
    for name in ("e2b", "experts"):
        gemma4.VARIANTS[name][1].update(SMALL_TOWER, head_dim=8, position_embedding_size=64)
        gemma4.TinyGemma4.build(name, Path(f"gemma4-{name}"), **{"experts": {"moe_intermediate_size": 8}}.get(name, {}))
    # GGUF implies this query scale.
    tiny.GEMMA2["query_pre_attn_scalar"] = SMALL["head_dim"]
    for name in ("paligemma2", "gemma3", "smolvlm"):
        built = vision.TinyVision.build(name, Path(name))
        if name == "gemma3":
            built.reference.config.text_config.query_pre_attn_scalar = SMALL["head_dim"]
            built.reference.config.save_pretrained(name)
            adapters.adapt(built.reference, FOLDER / "gemma3-lora", target_modules=["up_proj"], r=2)
            (FOLDER / "gemma3-lora" / "README.md").unlink()
    tiny.Tiny.build("llama3", Path("llama3"))
    Path("llama3/chat_template.jinja").write_text(LLAMA_TEMPLATE)


def write_files():
    formats = {"paligemma2": "q4_0", "gemma3": "sfp", "gemma4-e2b": "q8_0", "gemma4-experts": "q8_0", "llama3": None}
    for name, quantize in (formats | {"smolvlm": "bf16"}).items():
        gemmule.load(name, quantize=quantize, weights_cache=FOLDER / f"{name}.cache").close()
    tokenizer = FOLDER.parent / "sbs" / "tiny-gemma3" / "hf" / "tokenizer.model"
    for name in ("gemma3", "paligemma2"):
        Path(name, tokenizer.name).write_bytes(tokenizer.read_bytes())
    gemmule.convert("gemma3", FOLDER / "gemma3.gguf", quantize="q8_0")
    gemmule.convert("gemma3", FOLDER / "gemma3-folder", quantize="bf16")
    gemmule.convert("paligemma2", FOLDER / "paligemma2.sbs", quantize="sfp")


def write_expectations():
    lines, arrays = [], {}
    for name in FILES:
        facts, logits = observe(name)
        lines.append(json.dumps({"file": name, **facts}) + "\n")
        arrays |= {f"{name} {prompt}": rows for prompt, rows in logits.items()}
    (FOLDER / "facts.jsonl").write_text("".join(lines))
    np.savez(FOLDER / "logits.npz", **arrays)
    for name, surface in SURFACES.items():
        (FOLDER / f"surface-{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(surface()))))


if __name__ == "__main__":
    FOLDER.mkdir()
    vision.picture().save(PICTURE)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        build_sources()
        write_files()
    write_expectations()
