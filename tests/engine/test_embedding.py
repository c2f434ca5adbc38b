"""The embedder's loop, on a backend that gives each token's id as its state."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmule.core.step import Capacity, PoolSize
from gemmule.engine.embedding import EmbeddingEngine, Pooled
from gemmule.engine.request import Input

CAPACITY = Capacity(context=200, pools=(PoolSize(None, 7, 0),), step_tokens=100, step_outputs=5)


class Echo:
    """Its first step waits for `go`, so that a test can queue work behind it."""

    def __init__(self):
        self.steps = []
        self.began = threading.Event()
        self.go = threading.Event()
        self.aborts = 0

    def hidden_states(self, segments):
        self.steps.append(segments)
        self.began.set()
        assert self.go.wait(60)
        if any(13 in each.tokens for each in segments):
            raise RuntimeError("unlucky")
        return np.concatenate([each.tokens for each in segments])

    def abort(self):
        self.aborts += 1


def inputs(token, *lengths):
    return [Pooled(Input([token] * length), np.ndarray.tolist) for length in lengths]


def started():
    backend = Echo()
    return backend, EmbeddingEngine(lambda: backend, CAPACITY)


@given(st.lists(st.lists(st.integers(1, 200), max_size=12), min_size=1, max_size=4))
def test_every_input_runs_once_within_a_steps_limits(jobs):
    backend, engine = started()
    futures = [engine.submit(inputs(number, *lengths)) for number, lengths in enumerate(jobs)]
    backend.go.set()
    for number, (future, lengths) in enumerate(zip(futures, jobs, strict=True)):
        assert future.result(60) == [[number] * length for length in lengths]
    assert sum(map(len, backend.steps)) == sum(map(len, jobs))
    for step in backend.steps:
        pages = [page for each in step for page in each.page_tables[0]]
        assert len(set(pages)) == len(pages) and max(pages) < 7 and len(step) <= 5
        assert len(step) == 1 or sum(len(each.tokens) for each in step) <= 100


def test_a_query_does_not_wait_for_another_callers_documents():
    backend, engine = started()
    documents = engine.submit(inputs(1, *[100] * 50))
    assert backend.began.wait(60)
    query = engine.submit(inputs(2, 5))
    backend.go.set()
    assert query.result(60) and documents.result(60)
    assert [step[0].tokens[0] for step in backend.steps].index(2) <= 2


def test_cancelling_drops_the_rest_and_aborts_the_step():
    backend, engine = started()
    documents = engine.submit(inputs(1, *[100] * 50))
    assert backend.began.wait(60) and documents.cancel()
    backend.go.set()
    assert engine.submit(inputs(2, 1)).result(60) == [[2]]
    assert (len(backend.steps), backend.aborts) == (2, 1)


def test_the_loop_outlives_a_failed_step():
    backend, engine = started()
    backend.go.set()
    with pytest.raises(RuntimeError, match="unlucky"):
        engine.submit(inputs(13, 100, 100)).result(60)
    assert engine.submit(inputs(2, 1)).result(60) == [[2]]
