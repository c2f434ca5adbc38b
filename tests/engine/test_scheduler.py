"""The engine on a backend that stores token histories in its pages, and so sees any page that is wrong."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.costs import fix_costs
from hypothesis import given
from hypothesis import strategies as st

from gemmule.core.logits import HostLogits
from gemmule.core.step import PAGE_TOKENS, Capacity, PoolSize, first_visible, peak_pages
from gemmule.engine.capacity import CacheShape
from gemmule.engine.draft_model import DraftModel
from gemmule.engine.engine import Engine
from gemmule.engine.request import Input, Request

CONTEXT, LONGEST_BLOCK = 300, 70


def chain(state, token):
    return zlib.crc32(bytes([token]), state) & 0xFFFFFF


def states(tokens, blocks=()):
    """What each position has seen: the history up to itself, or up to the end of its two-way block."""
    history = [0]
    for token in tokens:
        history.append(chain(history[-1], token))
    ends = {position: stop for start, stop in blocks for position in range(start, stop)}
    return [history[ends.get(position, position + 1)] for position in range(len(tokens))]


class HistoryBackend:
    def __init__(self, capacity, aborts=()):
        self.capacity, self.aborts, self.steps = capacity, set(aborts), []
        self.slots = [{} for _ in capacity.pools]

    def step(self, segments):
        self.steps.append([(segment.start, len(segment.tokens)) for segment in segments])
        extra = sum(self.capacity.block_tokens for segment in segments if segment.blocks)
        assert 0 < sum(len(segment.tokens) for segment in segments) <= self.capacity.step_tokens + extra
        assert sum(len(segment.outputs) for segment in segments) <= self.capacity.step_outputs + extra
        if len(self.steps) in self.aborts:
            return None
        outputs = []
        for segment in segments:
            for size, slots, table in zip(self.capacity.pools, self.slots, segment.page_tables, strict=True):
                history = self._extend(size, slots, table, segment)
            outputs += [[history[position]] for position in segment.outputs]
        return [HostLogits(np.array(row, np.float32)) for row in outputs]

    def _extend(self, size, slots, table, segment):
        held, capacity = [page for page in table if page >= 0], self.capacity
        assert (
            len(set(held)) == len(held) <= peak_pages(CONTEXT, size.window, capacity.step_tokens, capacity.block_tokens)
        )
        assert max(held) < size.pages
        first = min([first_visible(segment.start, size.window), *(start for start, _ in segment.blocks)])
        places = {
            at: (table[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(first, segment.start + len(segment.tokens))
        }
        history = {-1: 0}
        for position, slot in places.items():
            if position >= segment.start:
                token = segment.tokens[position - segment.start]
                state = chain(history[position - 1], token)
                slots[slot] = {"position": position, "token": token, "state": state, "seen": state}
            history[position] = slots[slot]["state"]
            assert slots[slot]["position"] == position
            assert position - 1 not in history or history[position] == chain(
                history[position - 1], slots[slot]["token"]
            )
        for start, stop in segment.blocks:
            for position in range(start, stop):
                if position >= segment.start:
                    slots[places[position]]["seen"] = history[stop - 1]
                assert slots[places[position]]["seen"] == history[stop - 1]
        return {position: slots[slot]["seen"] for position, slot in places.items()}

    def abort(self):
        pass


class Probe(Request):
    def __init__(self, prompt, new_tokens=0, wanted=None, cancel_at=None, blocks=(), speculate=False):
        super().__init__(Input(prompt, blocks=blocks), wanted or [len(prompt) - 1])
        self.new_tokens, self.cancel_at = new_tokens, cancel_at
        self.guess_until = len(prompt) + new_tokens if speculate else 0
        self.seen, self.generated, self.endings, self.ended = [], [], [], threading.Event()

    def start(self, cached_tokens):
        self.cached_tokens = cached_tokens

    def read(self, logits):
        self.seen += [int(row.take()[0]) for row in logits]
        if len(self.seen) == self.cancel_at:
            self.engine.cancel(self)
        if len(self.generated) == self.new_tokens:
            return None
        self.generated.append(int(self.seen[-1] % 5 == 0))  # mostly zeros, so that guesses both hit and miss
        return self.generated[-1]

    def finish(self, error):
        self.endings.append(error)
        self.ended.set()


def run(engine, probes, groups=None):
    for probe in probes:
        probe.engine = engine
    with engine._lock:  # so that all of them arrive before the first step
        for group in sorted(set(groups or [0])):
            engine.submit([probe for index, probe in enumerate(probes) if not groups or groups[index] == group])
    for probe in probes:
        assert probe.ended.wait(60)
        if probe.endings[0]:
            raise probe.endings[0]


def engine_of(
    windows=(None,), step_tokens=64, step_outputs=8, spare=100, idle=100, aborts=(), block=0, draft_spare=None
):
    pools = tuple(PoolSize(window, peak_pages(CONTEXT, window, step_tokens, block) + spare, idle) for window in windows)
    capacity = Capacity(CONTEXT, pools, step_tokens, min(step_tokens, step_outputs), block)
    backend = HistoryBackend(capacity, aborts)
    draft = None
    if draft_spare is not None:  # it always guesses zero
        small = Capacity(CONTEXT, (PoolSize(40, peak_pages(CONTEXT, 40, 64) + draft_spare, idle),), 64, 1)
        draft = DraftModel(HistoryBackend(small, aborts), small, 9)
    return fix_costs(Engine(backend, capacity, draft)), backend


@st.composite
def probes(draw, block):
    stem = [draw(st.integers(0, 1))] * draw(st.integers(0, 150))
    prompt = stem + np.random.default_rng(draw(st.integers(0, 3))).integers(0, 9, draw(st.integers(1, 80))).tolist()
    blocks, start = [], draw(st.sampled_from([0, 20, 64]))
    while block and (stop := start + draw(st.sampled_from([2, 32, block]))) <= len(prompt):
        blocks.append((start, stop))
        start = stop + draw(st.sampled_from([0, 50]))
    if draw(st.booleans()):
        cancel_at = draw(st.none() | st.integers(1, 40))
        return Probe(
            prompt, draw(st.integers(0, 70)), blocks=blocks, cancel_at=cancel_at, speculate=draw(st.booleans())
        )
    return Probe(
        prompt, blocks=blocks, wanted=sorted(draw(st.sets(st.integers(0, len(prompt) - 1), min_size=1, max_size=30)))
    )


@given(
    data=st.data(),
    block=st.sampled_from([0, LONGEST_BLOCK]),
    windows=st.sampled_from([(None,), (2,), (40, None), (33, 64, None)]),
    step_tokens=st.sampled_from([1, 7, 32, 50, 128]),
    step_outputs=st.integers(1, 9),
    spare=st.sampled_from([0, 1, 5, 100]),
    idle=st.sampled_from([0, 3, 100]),
    aborts=st.sets(st.integers(1, 30), max_size=3),
    draft_spare=st.sampled_from([None, 0, 100]),
)
def test_any_load_gets_the_right_answers_and_leaks_no_page(data, **sizes):
    rounds = data.draw(st.lists(st.lists(probes(sizes["block"]), min_size=1, max_size=8), min_size=1, max_size=3))
    engine, _ = engine_of(**sizes)
    for batch in rounds:
        run(engine, batch, [data.draw(st.integers(0, 2)) for _ in batch])
        for probe in batch:
            history = states(probe.prompt.tokens + probe.generated, probe.prompt.blocks)
            expected = [history[position] for position in probe.wanted] + history[len(probe.prompt.tokens) :]
            assert probe.seen == (expected[: probe.cancel_at] if probe.cancelled else expected)
            assert probe.cancelled or len(probe.generated) == probe.new_tokens
            assert probe.endings == [None]
        drafting = engine.speculator.drafting
        for pool in engine.scheduler.cache.pools + (drafting.draft.cache.pools if drafting else []):
            assert pool.live == 0
            assert len(pool._idle) <= sizes["idle"]
            assert sorted([*pool._idle, *pool._free]) == list(range(pool._touched))


def test_decoding_goes_on_between_the_chunks_of_a_long_prompt():
    engine, backend = engine_of()
    run(engine, [Probe([1], new_tokens=20), Probe([2] * 280)])
    assert [step[0] for step in backend.steps] == [(position, 1) for position in range(21)]
    assert sum(len(step) == 2 for step in backend.steps) >= 280 / 64


def steps_until_answered(engine, backend, crowd, latecomer, after):
    """The latecomer arrives during the step `after`."""
    step, answered = backend.step, []

    def stepping(segments):
        if len(backend.steps) == after:
            with ThreadPoolExecutor(1) as client:
                client.submit(engine.submit, [latecomer]).result()
        return step(segments)

    backend.step = stepping
    finish = latecomer.finish
    latecomer.finish = lambda error: (answered.append(len(backend.steps)), finish(error))
    run(engine, crowd)
    assert latecomer.ended.wait(60)
    for probe in (*crowd, latecomer):
        assert probe.seen == states(probe.prompt.tokens + probe.generated)[len(probe.prompt.tokens) - 1 :]
    return answered[0] - after - 1


@pytest.mark.parametrize("sizes", [{"spare": 100}, {"spare": 0, "step_outputs": 32}], ids=["places", "pages"])
def test_a_request_with_many_answers_gives_way_at_once(sizes):
    crowd = [Probe([1, index], new_tokens=25) for index in range(40)]
    assert steps_until_answered(*engine_of(**sizes), crowd, Probe([3]), after=3) == 1


def test_a_short_prompt_does_not_wait_for_a_long_one():
    assert steps_until_answered(*engine_of(step_tokens=16), [Probe([1] * 290)], Probe([3] * 16), after=1) == 2


def test_guesses_save_steps_and_wrong_ones_leave_no_trace():
    engine, backend = engine_of(windows=(2, None))
    run(engine, [probe := Probe([1], new_tokens=250, speculate=True)])
    assert probe.seen == states([1, *probe.generated])
    assert 0 < engine.speculator.confirmed < engine.speculator.guessed
    assert len(backend.steps) == 251 - engine.speculator.confirmed


def test_a_prefix_that_a_batch_shares_is_computed_once():
    engine, backend = engine_of(windows=(40, None), step_tokens=256)
    run(engine, [Probe([1] * 96 + [index + 2]) for index in range(6)])
    assert sum(count for step in backend.steps for _, count in step) == 96 + 6


def test_the_least_recently_used_prefix_leaves_first():
    engine, _ = engine_of(idle=4)
    for token, cached in [(1, 0), (2, 0), (1, 64), (3, 0), (1, 64), (2, 0)]:
        run(engine, [probe := Probe([token] * 65)])
        assert probe.cached_tokens == cached


def test_a_failing_backend_fails_its_requests_and_the_engine_goes_on():
    engine, backend = engine_of()
    backend.step = lambda segments: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(engine, [Probe([1, 2])])
    del backend.step
    run(engine, [probe := Probe([1, 2])])
    assert probe.seen == states([1, 2])[-1:]


@given(st.integers(1, 200_000), st.integers(10**7, 10**11))
def test_the_cache_fits_its_budget_and_holds_one_full_context(most, budget):
    page_bytes = {512: 480_000, None: 96_000}
    shape = CacheShape(page_bytes, lambda context: 0)
    context = shape.longest_context(most, budget)
    assert context == most or shape.sequence_bytes(context + 1) > budget
    pools = shape.capacity(context, budget).pools
    assert sum(pool.pages * page_bytes[pool.window] for pool in pools) <= budget
    assert all(pool.pages >= peak_pages(context, pool.window, 256) for pool in pools)
