"""Which steps get Triton's kernels and CUDA graphs. The choice needs no GPU: stand-ins record what they are asked."""

import importlib.util
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import FIXTURE, random_ids
from helpers.torch_weights import CUDA_DEVICES

import gemmule
from gemmule.backends.torch import cuda
from gemmule.backends.torch import device as torch_devices


class SaysCuda:
    """A place on the CPU, under CUDA's name."""

    device = SimpleNamespace(type="cuda")

    def __init__(self, place):
        self._place = place

    def __getattr__(self, name):
        return getattr(self._place, name)


@pytest.fixture
def gpu(monkeypatch):
    """Its `calls` are those of the kernel and the graphs. Its `fault` is raised by the graphs.

    The attention kernel fails at the head sizes in `too_large`.
    """
    gpu = SimpleNamespace(calls=[], fault=None, too_large=())
    monkeypatch.setenv("GEMMULE_TRITON", "attention")

    def attend(columns, tables, tiles, query, cache, spec):
        if spec.head_size in gpu.too_large:
            raise RuntimeError("out of resource: shared memory")
        gpu.calls.append("kernel")
        return query

    monkeypatch.setattr(cuda, "attention", SimpleNamespace(attend=attend, tiles_of=lambda *_: None), raising=False)
    spec = importlib.util.find_spec("gemmule.backends.torch.cuda.graphs")
    spec.loader.exec_module(graphs := importlib.util.module_from_spec(spec))

    class Graphs(graphs.Graphs):
        spare = None

        def __init__(self, *_, **__):
            pass

        def run(self, segments):
            if gpu.fault:
                raise gpu.fault
            gpu.calls.append("graph")
            return torch.zeros(1, 512), [0]

    graphs.Graphs, graphs.PROMPT_ROWS = Graphs, 96
    monkeypatch.setitem(sys.modules, spec.name, graphs)
    return gpu


def load_as_cuda(monkeypatch, source=FIXTURE, **options):
    start = torch_devices.TorchBackend.start

    def on_cuda(network, weights, capacity):
        backend = start(network, weights, capacity)
        weights.options = SaysCuda(weights.options)
        return backend

    monkeypatch.setattr(torch_devices.TorchBackend, "start", on_cuda)
    return load_on_the_cpu(source, **options)


def load_on_the_cpu(source=FIXTURE, **options):
    return gemmule.load(source, device="torch:cpu", precision="float32", threads=1, **options)


def test_small_steps_get_a_graph_and_the_others_the_kernel(gpu, monkeypatch):
    model = load_as_cuda(monkeypatch)
    assert gpu.calls == ["graph"]  # the trial at loading

    def calls(prompt):
        gpu.calls.clear()
        model.logits(prompt, positions=[-1])
        return gpu.calls

    assert calls(random_ids(96, seed=1)) == ["graph"]
    assert calls(random_ids(97, seed=2)) == ["kernel"] * 3  # one for each layer
    assert calls(model.embed([5, 6])) == ["kernel"] * 3


def test_other_devices_get_neither(gpu):
    model = load_on_the_cpu()
    for count in (5, 100):
        model.logits(random_ids(count))
    assert gpu.calls == []


def test_without_a_compiler_pytorchs_own_ops_run(gpu, monkeypatch, caplog):
    gpu.fault, gpu.too_large, ids = RuntimeError("no C compiler"), range(1024), random_ids(100)
    expected = load_on_the_cpu().logits(ids)
    assert np.array_equal(load_as_cuda(monkeypatch).logits(ids), expected)
    assert gpu.calls == [] and "without CUDA graphs. The first failure was: no C compiler" in caplog.text


def test_without_triton_there_is_one_note(monkeypatch, caplog):
    monkeypatch.delenv("GEMMULE_TRITON", raising=False)
    monkeypatch.setitem(sys.modules, "gemmule.backends.torch.cuda.fused", None)
    expected = load_on_the_cpu().logits([5, 6])
    assert np.array_equal(load_as_cuda(monkeypatch).logits([5, 6]), expected)
    assert caplog.text.count("slower") == caplog.text.count("since it runs without Triton. ") == 1


def test_attention_that_fails_in_a_later_step_leaves_the_rest_on(gpu, gemma4, monkeypatch, caplog):
    model = load_as_cuda(monkeypatch, gemma4("e2b").folder)
    sizes = [layer.attention.head_size for layer in model.runner.engine.backend()._spec.layers]
    gpu.too_large = [max(sizes)]
    for seed in range(2):
        gpu.calls.clear()
        model.logits(random_ids(100, seed=seed), positions=[-1])
        assert gpu.calls == ["kernel"] * sizes.count(min(sizes))
    assert caplog.text.count(f"without Triton's attention for heads of {max(sizes)}. ") == 1
    assert model.runner.engine.backend()._graphs


def test_a_graph_that_fails_later_leaves_the_kernels_on(gpu, monkeypatch, caplog):
    model = load_as_cuda(monkeypatch)
    gpu.fault = RuntimeError("capture failed")
    model.logits(random_ids(5))
    assert gpu.calls == ["graph", *["kernel"] * 3] and "without CUDA graphs" in caplog.text


def test_a_prompts_graph_that_fails_leaves_those_of_decoding_on(gpu, monkeypatch):
    model = load_as_cuda(monkeypatch)
    gpu.fault = RuntimeError("capture failed")
    model.logits(random_ids(70), positions=[-1])
    gpu.fault = None
    model.logits(random_ids(70, seed=1), positions=[-1]), model.logits([5])
    assert gpu.calls == ["graph", *["kernel"] * 6, "graph"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", ("FusedDecoderOps", "TritonMatmuls", ["graph"])),
        ("attention", ("TorchDecoderOps", "Matmuls", ["graph"])),
        ("0", ("TorchDecoderOps", "Matmuls", [])),
    ],
)
def test_the_user_turns_kernels_off(gpu, tiny, monkeypatch, setting, expected):
    pytest.importorskip("triton")
    monkeypatch.setenv("GEMMULE_TRITON", setting)
    monkeypatch.setattr("gemmule.backends.torch.cuda.matmuls.TritonMatmuls.check", Mock())
    backend = load_as_cuda(monkeypatch, tiny("gemma2-wide").folder, quantize="q4_0").runner.engine.backend()
    assert (backend._shared.ops.__name__, type(backend._weights.matmuls).__name__, gpu.calls) == expected


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("GEMMULE_TRITON", "off")
    with pytest.raises(gemmule.UnsupportedError, match=r"GEMMULE_TRITON is 'off'\. Set it to 1, attention or 0"):
        load_on_the_cpu()


def test_a_lack_of_memory_is_not_blamed_on_triton(gpu, monkeypatch):
    gpu.fault = torch.OutOfMemoryError("CUDA out of memory.")
    with pytest.raises(gemmule.OutOfMemoryError, match="ran out of memory"):
        load_as_cuda(monkeypatch)


@pytest.mark.skipif(not CUDA_DEVICES, reason="needs an NVIDIA GPU: run scripts/test-gpu")
@pytest.mark.parametrize("name", CUDA_DEVICES or ["torch:cuda"])
def test_a_real_gpu_gets_its_kernels_and_graphs(tiny, name, caplog):
    backend = gemmule.load(tiny("gemma2-wide").folder, device=name, quantize="q4_0").runner.engine.backend()
    assert backend._graphs is not None and "slower" not in caplog.text
    kinds = backend._shared.ops, type(backend._weights.matmuls)
    assert [kind.__name__ for kind in kinds] == ["FusedDecoderOps", "TritonMatmuls"]
