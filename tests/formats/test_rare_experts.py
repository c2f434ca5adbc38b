"""Gemma 4's experts in the GGUF types of the smallest mixes."""

import gguf
import numpy as np
import torch
from helpers import mean_kl, random_ids
from helpers.gemma4 import FULL, SLIDING, TinyGemma4
from helpers.ggufs import Type, finish, random_rows

import gemmule

# For each layer: the type of the fused gate and up matrices, and that of the down matrices.
TYPES = [("iq1_m", "mxfp4"), ("iq2_s", "iq3_xxs")]


def test_experts_in_lattice_types_and_mxfp4(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4, "top_k_experts": 2}
    tiny = TinyGemma4.build("experts", tmp_path / "m", **sizes, num_hidden_layers=2, layer_types=[SLIDING, FULL])
    plain = gguf.GGUFReader(gemmule.convert(tiny.folder, tmp_path / "f32.gguf").files[0])
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "gemma4")
    for key, field in plain.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in plain.tensors:
        if not tensor.name.endswith("_exps.weight"):
            writer.add_tensor(tensor.name, tensor.data)
    random = np.random.default_rng(0)
    for index, (layer, kinds) in enumerate(zip(tiny.reference.model.language_model.layers, TYPES, strict=True)):
        for name, kind in zip(("gate_up", "down"), kinds, strict=True):
            weight = layer.experts.get_parameter(f"{name}_proj")
            count, rows, columns = weight.shape
            stored, values = random_rows(kind, count * rows, columns, random, spread=columns**-0.5)
            weight.data = torch.tensor(values).reshape(weight.shape)
            stored = stored.reshape(count, rows, -1)
            writer.add_tensor(f"blk.{index}.ffn_{name}_exps.weight", stored, raw_dtype=Type[kind.upper()])
    finish(writer)

    ids = random_ids(20)
    with gemmule.load(tmp_path / "m.gguf") as model:
        assert mean_kl(tiny.logits(ids), model.logits(ids)) < 0.003
