"""Triton's kernels: on a GPU where there is one, and else in Triton's interpreter."""

import json
import os
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from helpers import mean_kl, random_ids, run_python
from helpers.engines import load_with
from helpers.gemma4 import FULL, SLIDING, TinyGemma4
from helpers.tiny import Tiny
from helpers.torch_weights import CUDA_DEVICES, WHOLE_BLOCKS, Watch, random_matrix, tensor_of

import gemmule
from gemmule.backends.inputs import AttentionMetadata
from gemmule.backends.torch.attention import LayerCache
from gemmule.backends.torch.fallbacks import Fallbacks
from gemmule.backends.torch.options import TensorOptions
from gemmule.backends.torch.repacking import FLOATS, layout_of, repacked
from gemmule.codecs.blocks import BLOCK_FORMATS
from gemmule.codecs.grouped import format_named
from gemmule.core.step import PAGE_TOKENS, Segment
from gemmule.spec import AttentionSpec, RopeSpec

interpreter = pytest.importorskip("triton.runtime.interpreter", reason="Triton is for Linux alone")

from gemmule.backends.torch.cuda import attention, fused, matmuls, tiled_product, unpacking, vector_product  # noqa: E402


@pytest.fixture(params=CUDA_DEVICES or ["torch:cpu", "torch:cuda"])
def device(request, monkeypatch):
    """With an interpreter that rounds to bfloat16 as a GPU does, and does not multiply its bits as integers."""
    builder, convert = interpreter.InterpreterBuilder, interpreter._convert_float
    dot, float32, bfloat16 = builder.create_dot, interpreter.tl.float32, interpreter.tl.bfloat16

    def converted(data, old, new, rounding):
        if (old, new) == (float32, bfloat16):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        return data.astype(np.uint32) << 16 if (old, new) == (bfloat16, float32) else convert(data, old, new, rounding)

    def widened_dot(self, a, b, *others):
        return dot(self, self.cast_impl(a, float32), self.cast_impl(b, float32), *others)

    monkeypatch.setattr(interpreter, "_convert_float", converted)
    monkeypatch.setattr(builder, "create_dot", widened_dot)
    return request.param


@pytest.fixture(autouse=True)
def _no_fallbacks(request, monkeypatch):
    """A kernel that fails must fail the test, unless that reads the note on it."""
    if "caplog" not in request.fixturenames:
        monkeypatch.setattr(Fallbacks, "run", lambda _, name, kernel, plain, variant=None: kernel())


def place_on(device, dtype=torch.float32):
    return TensorOptions(torch.device(device.removeprefix("torch:")), dtype)


def inputs(*shape):
    """They are exact in bfloat16."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().float().numpy()


def assert_product(result, x, values, dtype):
    """Within what float32 sums lose. The tensor cores get weights that are rounded to their type."""
    if x.shape[-2] > matmuls.VECTOR_TOKENS:
        values = torch.tensor(values).to(dtype).float().numpy()
    assert result.dtype == torch.float32
    assert (np.abs(result.cpu().numpy() - x.astype(np.float64) @ values.mT) <= 1e-5 * (abs(x) @ abs(values).mT)).all()


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_every_format_against_the_gguf_package(device, name):
    place, kernels = place_on(device), matmuls.TritonMatmuls(Fallbacks())
    matrix, values = random_matrix(name, 7, 256, place)
    assert np.array_equal(kernels.rows(matrix, place.put(np.array([6, 0, 6]))).cpu(), values[[6, 0, 6]])
    for x in (inputs(1, 256), inputs(5, 256)):
        assert_product(kernels.product(place.put(x), matrix), x, values, place.dtype)


@pytest.mark.parametrize("name", ["uint1_g128_f16", "uint3_g64_bf16", "int2_g16_f32", "uint8_g256_f16", "nf4_g64_f32"])
def test_formats_of_packed_safetensors(device, name):
    place, kernels, number_format = place_on(device), matmuls.TritonMatmuls(Fallbacks()), format_named(name)
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (5 * 512 // number_format.block_values, number_format.block_bytes), np.uint8)
    fields = torch.tensor(blocks[:, : number_format.codes_start]).view(FLOATS[number_format.field.name])
    blocks[:, : number_format.codes_start] = fields.copy_(torch.tensor(rng.normal(0, 0.1, fields.shape))).view(
        torch.uint8
    )
    tensor = tensor_of(blocks.reshape(5, -1), number_format)
    matrix = repacked(tensor, layout_of(tensor), place)
    np.testing.assert_allclose(kernels.rows(matrix, place.put(np.arange(5))).cpu(), tensor.values(), 1e-6, 1e-7)
    for x in (inputs(2, 512), inputs(5, 512)):
        assert_product(kernels.product(place.put(x), matrix), x, tensor.values(), place.dtype)


@pytest.mark.parametrize("magnitude", [2.0**-40, 2.0**30])
def test_inputs_far_from_one(device, magnitude):
    """The kernels scale their sums."""
    place, kernels = place_on(device, torch.bfloat16), matmuls.TritonMatmuls(Fallbacks())
    matrix, values = random_matrix("q6_k", 3, 256, place)
    for x in (inputs(1, 256) * magnitude, inputs(5, 256) * magnitude):
        assert_product(kernels.product(place.put(x), matrix), x, values, place.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "tokens", "rows", "columns"),
    [
        ("q4_0", 3, 6, 1056),
        ("q5_k", 2, 11, 768),
        ("q8_0", 1, 3, 4128),
        ("q8_0", 16, 67, 160),
        ("q4_k", 70, 67, 256),
        ("q6_k", 257, 9, 1280),
        ("q4_0", 0, 9, 32),
    ],
)
def test_sizes_that_fill_no_tile(device, monkeypatch, dtype, name, tokens, rows, columns):
    monkeypatch.setattr(tiled_product, "BUSY_PROGRAMS", 8)  # some programs then take several steps
    monkeypatch.setattr(vector_product, "MANY_ROWS", 9)
    monkeypatch.setattr(matmuls, "WORKING_BYTES", 5 * columns * dtype.itemsize)
    place, x = place_on(device, dtype), inputs(tokens, columns)
    matrix, values = random_matrix(name, rows + 1, columns, place)
    result = matmuls.TritonMatmuls(Fallbacks()).product(place.put(x), matrix[1:])
    if tokens > matmuls.TILED_TOKENS and result.is_cpu and dtype == torch.bfloat16:  # a CPU's matmul rounds its sums
        assert torch.equal(result, matmuls.Matmuls().product(place.put(x), matrix[1:]))
    else:
        assert_product(result, x, values[1:], dtype)


@pytest.mark.parametrize("height", [1, 2, 17])
def test_each_tile_meets_its_expert(device, height):
    place, owners, x = place_on(device, torch.bfloat16), np.array([3, 0, 3]), inputs(3, height, 256)
    matrix, values = random_matrix("q4_k", 4 * 6, 256, place)
    result = matmuls.TritonMatmuls(Fallbacks()).chosen_products(place.put(x), matrix, 4, place.put(owners))
    assert_product(result, x, values.reshape(4, 6, 256)[owners], place.dtype)


@pytest.mark.parametrize(("size", "dtype"), [(512, torch.float32), (40, torch.float32), (64, torch.bfloat16)], ids=str)
def test_attention_matches_pytorchs(device, monkeypatch, size, dtype):
    """A prompt's chunk and a lone token, whose windows start inside a page."""
    monkeypatch.setattr(attention, "MOST_SPLITS", 4)
    place, tables, window = place_on(device, dtype), [], 29
    segments = [Segment(30, [0] * 5, [[2, 0]], []), Segment(50, [0], [[3, 1]], [])]
    metadata = AttentionMetadata(segments, 0, window, "inside", False, tables)
    keys, values = place.put(inputs(2, 1, 4, PAGE_TOKENS, size))
    query, spec = place.put(inputs(size, 6, 2)).permute(1, 2, 0), AttentionSpec(2, 1, size, size**-0.5, RopeSpec(1e4))
    arguments = (place.put(metadata.columns), place.put(np.array(tables)), attention.tiles_of(metadata, place))
    result = attention.attend(*arguments, query, LayerCache(keys.to(dtype), values.to(dtype)), spec)
    rows = [(each.page_tables[0], each.start + row + 1) for each in segments for row in range(len(each.tokens))]
    for row, (pages, stop) in enumerate(rows):
        seen = (side[0, pages].flatten(0, 1)[stop - window : stop] for side in (keys, values))
        expected = torch.nn.functional.scaled_dot_product_attention(query[row], *seen)
        assert (result[row] - expected).abs().max() < (1e-5 if dtype == torch.float32 else 0.02)


def test_the_check_at_loading_turns_off_a_kernel_with_wrong_results(device, monkeypatch, caplog):
    place, fallbacks, x = place_on(device), Fallbacks(), inputs(1, 64)
    (matrix, values), (other, _) = (random_matrix(name, 4, 64, place) for name in ("q4_0", "q8_0"))
    kernels, products, launched = matmuls.TritonMatmuls(fallbacks), matmuls._products, []

    def faulty(tiles, own, *others):
        launched.append((tiles.shape[1], own.layout))
        return products(tiles, own, *others) + 1000 * (launched[-1] == (1, matrix.layout))

    monkeypatch.setattr(matmuls, "_products", faulty)
    monkeypatch.setattr(matmuls, "TILED_TOKENS", 17)
    kernels.check(matrix)
    fallbacks.report()
    assert "without Triton's vector product. The first failure was: a matmul of 1 by 64 gave wrong" in caplog.text
    launched.clear()
    assert_product(kernels.product(place.put(x), matrix), x, values, place.dtype)
    kernels.product(place.put(x), other), kernels.product(place.put(inputs(5, 64)), matrix)
    assert launched == [(1, other.layout), (5, matrix.layout)]


def load_with_kernels(folder, device, monkeypatch, load=gemmule.load, **options):
    if device == "torch:cpu":  # the interpreter takes milliseconds over each program
        monkeypatch.setattr(vector_product, "TILE_ROWS", 256)
        monkeypatch.setattr(tiled_product, "TILE_ROWS", 256)
    model = load(folder, device=device, threads=1, **options)
    backend = model.runner.engine.backend()
    if device == "torch:cpu":
        backend._start_kernels()
    assert backend._shared.ops is fused.FusedDecoderOps and isinstance(backend._weights.matmuls, matmuls.TritonMatmuls)
    return model


@pytest.mark.parametrize("name", ["gemma2-odd", "gemma3", "llama3"])
def test_fused_ops_match_transformers(tmp_path, device, monkeypatch, name):
    layers = {"num_hidden_layers": 2} | ({"layer_types": [FULL, SLIDING]} if "gemma" in name else {})
    tiny, ids = Tiny.build(name, tmp_path, **layers), random_ids(3)
    model = load_with_kernels(tmp_path, device, monkeypatch, precision="float32")
    np.testing.assert_allclose(model.logits(ids), tiny.logits(ids), rtol=0, atol=1e-3)


def test_fused_ops_on_the_wanted_rows_alone(gemma4, device, monkeypatch):
    """In chunks of two tokens, the first of which has no such row."""
    monkeypatch.setattr("gemmule.backends.torch.device.has_bfloat16", lambda _: True)
    folder, ids = gemma4("e2b").folder, random_ids(4)
    expected = gemmule.load(folder, precision="float32").logits(ids, positions=[-1])
    model = load_with_kernels(folder, device, monkeypatch, load=partial(load_with, step_tokens=2))
    assert mean_kl(expected, model.logits(ids, positions=[-1])) < 0.003


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    sizes = WHOLE_BLOCKS | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "moe_intermediate_size": 32}
    return TinyGemma4.build("experts", tmp_path_factory.mktemp("experts"), **sizes, top_k_experts=2).folder


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_a_quantized_model_with_experts(experts, device, monkeypatch, precision):
    monkeypatch.setattr("gemmule.backends.torch.device.has_bfloat16", lambda _: True)
    ids = random_ids(2 if precision == "float32" else 5)
    expected = gemmule.load(experts, quantize="q4_0", precision="float32").logits(ids)
    logits = load_with_kernels(experts, device, monkeypatch, quantize="q4_0", precision=precision).logits(ids)
    assert np.abs(logits - expected).max() < 1e-3 if precision == "float32" else mean_kl(expected, logits) < 0.003


@pytest.mark.parametrize(
    ("module", "kernel", "name"),
    [
        (fused, "_add_norm", "norm"),
        (fused, "_gate", "MLP gate"),
        (fused, "_rotate_and_cache", "RoPE"),
        (vector_product, "_vector_product", "vector product"),
        (unpacking, "_expand", "unpacking"),
    ],
)
def test_a_kernel_that_fails_turns_off_only_itself(experts, device, monkeypatch, caplog, module, kernel, name):
    options = {"quantize": "q4_0", "precision": "float32"}
    expected, broken = gemmule.load(experts, **options).logits([7]), MagicMock()
    broken.__getitem__.side_effect = RuntimeError("out of resource: shared memory")
    monkeypatch.setattr(matmuls.TritonMatmuls, "check", lambda *_: None)  # so that it fails in a step
    monkeypatch.setattr(module, kernel, broken)
    model = load_with_kernels(experts, device, monkeypatch, **options)
    assert np.abs(model.logits([7]) - expected).max() < 1e-3
    (note,) = (line for line in caplog.messages if "slower" in line)
    assert note.endswith("out of resource: shared memory")
    assert note.count("Triton's") == note.count(f"Triton's {name}") == broken.__getitem__.call_count


def test_a_graph_could_replay_a_step(experts, device, monkeypatch):
    """Other tokens choose other experts. Every launch stays the same, and nothing waits for the device."""
    model, steps = load_with_kernels(experts, device, monkeypatch, quantize="q4_0"), []
    backend, kind = model.runner.engine.backend(), type(fused._gate)
    run, forward = kind.run, type(backend._network).forward

    def described(value):
        if isinstance(value, tuple):
            return [described(each) for each in value]
        return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value

    def recorded(kernel, *arguments, **options):
        if "attention" not in kernel.fn.__module__:
            steps[-1].append((kernel.fn.__name__, described(arguments), options))
        return run(kernel, *arguments, **options)

    def watched(network, ops):
        steps.append([])
        with Watch() as watch:
            logits = forward(network, ops)
        assert not Watch.reads_back(watch.ops)
        return logits

    if backend._graphs:
        monkeypatch.setattr(backend._graphs, "takes", lambda _: False)
    monkeypatch.setattr(kind, "run", recorded)
    monkeypatch.setattr(type(backend._network), "forward", watched)
    model.logits([7]), model.logits([99])
    assert steps[0] == steps[1]
    assert {name for name, *_ in steps[0]} == {"_expand", "_vector_product", "_add_norm", "_gate", "_rotate_and_cache"}


def test_every_kernel_compiles_and_fits_each_gpu():
    """The interpreter takes much that the compiler does not. Triton's cache makes all runs but the first quick."""
    shared_bytes = {75: 64 << 10, 86: 99 << 10, 90: 227 << 10}  # the most for one program
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemmule-ci" / "triton"
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "TRITON_STORE_BINARY_ONLY": "1"}
    script = Path(__file__).with_name("compile_kernels.py").read_text()
    output = run_python(script, *shared_bytes, "--formats", "q4_k", "q6_k", env=os.environ | settings)
    kernels = [json.loads(line) for line in output.splitlines()]
    names = {"_attend", "_join", "_vector_product", "_tiled_product", "_expand"}
    names |= {"_add_norm", "_gate", "_rotate_and_cache"}
    for capability, most in shared_bytes.items():
        own = [each for each in kernels if each["capability"] == capability]
        assert {each["name"] for each in own} == names
        assert not [each for each in own if each["shared_bytes"] > most]
        assert not [each for each in own if each["name"] == "_vector_product" and each["stack_bytes"]]
