"""Quantized weights stay packed. On a CPU, these run the path of a device without Triton."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import random_ids
from helpers.adapters import adapt
from helpers.gemma4 import TinyGemma4
from helpers.tiny import Tiny
from helpers.torch_weights import WHOLE_BLOCKS, Watch, held_bytes, random_matrix, tensor_of

import gemmule
from gemmule.backends.torch import matmuls
from gemmule.backends.torch.layer_table import LayerTable
from gemmule.backends.torch.options import TensorOptions
from gemmule.backends.torch.packed import PackedMatrix
from gemmule.backends.torch.repacking import layout_of, repacked
from gemmule.codecs.blocks import BLOCK_FORMATS
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.grouped import format_named
from gemmule.spec import EXPERT_MATRICES


@pytest.fixture
def place(torch_device):
    return TensorOptions(torch.device(torch_device.removeprefix("torch:")), torch.float32)


def assert_same_logits(source, device, **options):
    ours, theirs = (gemmule.load(source, device=each, precision="float32", **options) for each in (device, "cpu"))
    for count in (1, 40):
        np.testing.assert_allclose(*(each.logits(random_ids(count)) for each in (ours, theirs)), rtol=0, atol=1e-3)
    return ours


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_values_are_those_of_the_gguf_package(place, monkeypatch, name):
    monkeypatch.setattr("gemmule.codecs.tensor.SLAB_BYTES", 3 * 2 * 768)
    matrix, expected = random_matrix(name, 7, 768, place)
    assert np.array_equal(matrix.values().cpu(), expected)
    assert np.array_equal(matmuls.Matmuls().rows(matrix, place.put(np.array([6, 0, 6]))).cpu(), expected[[6, 0, 6]])
    assert matrix.nbytes <= 1.06 * FORMATS[name].byte_count(expected.size)


@pytest.mark.parametrize("codes", [*(f"uint{bits}" for bits in range(1, 9)), "int2", "int4", "int8", "nf4", "e2m1"])
def test_packed_safetensors_keep_their_values(place, codes):
    rng = np.random.default_rng(0)
    for group, field, scale in ((16, "f16", 1.0), (64, "bf16", 0.25), (128, "f32", 1.0)):
        number_format = format_named(f"{codes}_g{group}_{field}")
        blocks = rng.integers(0, 256, (6, number_format.block_bytes), np.uint8)
        blocks[:, : number_format.codes_start] &= 0xBF  # finite
        tensor = tensor_of(blocks.reshape(3, -1), number_format, scale=scale)
        values = repacked(tensor, layout_of(tensor), place).values().cpu()
        np.testing.assert_allclose(values, tensor.values(), rtol=0, atol=1e-37)
        assert layout_of(replace(tensor, shape=(3, tensor.shape[1] - 8))) is None


@pytest.mark.parametrize("name", [*BLOCK_FORMATS, "uint3_g64_bf16", "f32", "f16", "bf16", "tq2_0"])
def test_the_layer_table_is_decoded_as_on_the_host(place, name):
    number_format = format_named(name)
    blocks = np.random.default_rng(0).integers(0, 256, (5, number_format.byte_count(512)), np.uint8) & 0xBB  # finite
    tensor, ids = tensor_of(blocks, number_format, scale=0.5), [4, -1, 0, 5]
    table = LayerTable(tensor, 2, place)
    rows = place.put(table.rows(ids))
    with Watch() as watch:
        values = table.decoded(rows)
    np.testing.assert_allclose(values.cpu(), tensor.values()[[4, 2, 0, 2]], rtol=1e-6, atol=1e-37)
    assert (rows.dtype == torch.uint8) == (name != "tq2_0")
    assert not Watch.reads_back(watch.ops) and "aten.lift_fresh.default" not in watch.ops  # so a graph can replay it


def test_no_more_than_a_slab_is_expanded(place, monkeypatch):
    matrix, values = random_matrix("q5_k", 21, 256, place)
    x, sizes, expand = np.random.default_rng(0).normal(size=(3, 2, 256)).astype(np.float32), [], PackedMatrix.values
    monkeypatch.setattr(matmuls.Matmuls, "_slab_values", lambda *_: 8 * 256)
    monkeypatch.setattr(PackedMatrix, "values", lambda self: sizes.append(len(self)) or expand(self))
    product = matmuls.Matmuls().product(place.put(x[0]), matrix)
    np.testing.assert_allclose(product.cpu(), x[0] @ values.T, atol=1e-3)
    chosen = matmuls.Matmuls().chosen_products(place.put(x), matrix, 3, place.put(np.array([2, 0, 2])))
    np.testing.assert_allclose(chosen.cpu(), x @ values.reshape(3, 7, 256)[[2, 0, 2]].mT, atol=1e-3)
    assert sizes == [8, 8, 5, 7, 7, 7]


@pytest.mark.parametrize("quantize", ["q4_0", "q8_0", "q4_k_m"])
def test_weights_take_what_their_file_does(tiny, tmp_path, torch_device, quantize):
    gemmule.convert(tiny("gemma2-wide").folder, path := tmp_path / "m.gguf", quantize=quantize)
    model = assert_same_logits(path, torch_device)
    assert gemmule.inspect(path, device=torch_device).weight_bytes == held_bytes(model) < 1.1 * path.stat().st_size


def test_quantizing_at_load_packs_and_a_float_type_expands(tiny, tmp_path, torch_device):
    gemmule.convert(folder := tiny("gemma2-wide").folder, path := tmp_path / "m.gguf", quantize="q4_0")
    for source, quantize, least, most in ((folder, "q4_0", 0.9, 1.1), (path, "f32", 3, 8)):
        size = held_bytes(gemmule.load(source, device=torch_device, quantize=quantize))
        assert size == gemmule.inspect(source, device=torch_device, quantize=quantize).weight_bytes
        assert least < size / path.stat().st_size < most


def test_experts(tmp_path, torch_device):
    TinyGemma4.build("experts", tmp_path, **WHOLE_BLOCKS, moe_intermediate_size=32)
    tensors = assert_same_logits(tmp_path, torch_device, quantize="q4_0").runner.engine.backend()._weights.tensors
    assert {type(tensors[f"layers.0.{name}"]) for name in EXPERT_MATRICES} == {PackedMatrix}


def test_an_adapter_over_packed_weights(tmp_path, torch_device):
    tiny = Tiny.build("gemma2-wide", tmp_path / "base")
    adapt(tiny.reference, tmp_path / "lora", strength=0.03, target_modules=["q_proj", "up_proj", "embed_tokens"])
    assert_same_logits(tiny.folder, torch_device, quantize="q8_0", lora=tmp_path / "lora")
