"""Steps that are padded for CUDA graphs. Without a GPU, a graph is stood in for by its first step's tensors."""

from unittest.mock import Mock

import numpy as np
import pytest
from helpers import random_ids
from helpers.gemma4 import FULL, SLIDING, TinyGemma4
from helpers.torch_weights import CUDA_DEVICES
from hypothesis import given
from hypothesis import strategies as st

import gemmule
from gemmule.backends.torch.decoder_ops import GRAPH_ROWS
from gemmule.backends.torch.layer_table import LayerTable
from gemmule.core.step import Segment

pytest.importorskip("triton", reason="Triton is for Linux alone")

from gemmule.backends.torch.cuda import attention, graphs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its last layer reads another's cache, for the wanted rows alone."""
    sizes = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    return TinyGemma4.build("e2b", tmp_path_factory.mktemp("graphs"), **sizes).folder


@pytest.fixture(params=CUDA_DEVICES or ["torch:cpu"])
def models(request, folder, monkeypatch, caplog):
    """One with graphs, and one on the default device."""
    model = gemmule.load(folder, device=request.param, precision="float32", threads=1)
    if request.param == "torch:cpu":
        monkeypatch.setattr(graphs.Graphs, "_captured", lambda _, step: step)
        monkeypatch.setattr(attention, "BUSY_PROGRAMS", 1)  # the interpreter takes milliseconds over each program
        model.runner.engine.backend().start_triton(attention_only=True)
    yield model, gemmule.load(folder, precision="float32")
    assert not [record for record in caplog.get_records("call") if "slower" in record.message]


def sizes_of(model):
    return set(model.runner.engine.backend()._graphs._graphs) - {(1, 1)}  # less the trial at loading


def test_prompts_of_other_lengths_share_a_graph(models):
    ours, theirs = models
    for seed, (length, positions) in enumerate([(65, [3, 64]), (94, [0, 40, 93]), (96, [1, 2, 50, 95])]):
        ids = random_ids(length, seed=seed)
        expected = theirs.logits(ids, positions=positions)
        np.testing.assert_allclose(ours.logits(ids, positions=positions), expected, rtol=0, atol=1e-3)
    assert sizes_of(ours) == {(96, 4)}


def test_several_sequences_share_a_step(models):
    for seed, lengths in enumerate([(1, 33, 35), (2, 1, 66, 1)]):
        segments = [
            Segment(0, random_ids(length, seed=10 * seed + index), [range(3 * index, 3 * index + 3)] * 2, [length - 1])
            for index, length in enumerate(lengths)
        ]
        ours, theirs = ([row.take() for row in model.runner.engine.backend().step(segments)] for model in models)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
    assert sizes_of(models[0]) == {(96, 4)}


def test_a_step_that_fails_halfway_moves_no_later_input(models, monkeypatch):
    ours, theirs = models
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk"):
        patch.setattr(LayerTable, "rows", Mock(side_effect=OSError("The disk is gone.")))
        ours.logits([5])
    np.testing.assert_allclose(ours.logits([9]), theirs.logits([9]), rtol=0, atol=1e-3)


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 20)), min_size=1, max_size=20))
def test_padding_has_room_for_the_spare_outputs_and_every_tile(counts):
    segments = [Segment(0, [0] * tokens, [], range(min(tokens, outputs))) for tokens, outputs in counts]
    (rows, wanted), (size, outputs) = graphs._counts(segments), graphs._padded_size(segments)
    if rows <= GRAPH_ROWS:
        assert rows <= size == outputs < 2 * rows
        return
    lengths = [len(segment.tokens) for segment in segments] + [size - rows]
    assert 0 <= outputs - wanted <= size - rows < size / 3 + outputs
    assert lengths.count(1) <= outputs + 1
    assert sum(-(-length // attention.TILE_ROWS) for length in lengths) <= size // attention.TILE_ROWS + outputs
