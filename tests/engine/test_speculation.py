"""How many guesses a step takes, on a simulated machine whose clock moves only by the costs that it is given."""

import threading

import numpy as np
import pytest

from gemmule.core.logits import HostLogits
from gemmule.core.step import Capacity, PoolSize
from gemmule.engine.costs import FORGET_AFTER, StepCosts
from gemmule.engine.draft_model import DraftModel
from gemmule.engine.engine import Engine
from gemmule.engine.request import Input, Request

VOCABULARY = 200
CAPACITY = Capacity(4096, (PoolSize(None, 1024, 64),), 256, 64)
PROMPT = 60
CURVES = {
    "free": lambda tokens: 1 + 0.01 * tokens,
    "cpu": lambda tokens: max(1 + 0.08 * (tokens - 1), 0.2 * tokens),
    "tiles": lambda tokens: 1 + 0.6 * ((tokens - 1) // 4),
    "compute-bound": float,
}


def prose(length, seed=0):
    """Some pairs recur, and what follows them is new."""
    return np.random.default_rng(seed).integers(0, 40, PROMPT + length).tolist()


def copying(length, seed=0):
    return (np.random.default_rng(seed).permutation(VOCABULARY)[:PROMPT].tolist() * length)[: PROMPT + length]


class Machine:
    def __init__(self, noise):
        self.now, self.pace, self.text = 0.0, 1.0, []
        self._noise, self._random = noise, np.random.default_rng(0)

    def spend(self, seconds):
        is_descheduled = self._random.random() < self._noise / 10
        self.now += self.pace * seconds * (1 + self._noise * self._random.normal()) * (5 if is_descheduled else 1)


class Oracle:
    """A backend that knows the machine's text, and predicts a share of it."""

    def __init__(self, machine, curve, accuracy=lambda position: 1, lead=lambda right: 2):
        self._machine, self._curve, self._accuracy, self._lead = machine, curve, accuracy, lead
        self._random = np.random.default_rng(1)
        self.sizes = []

    def step(self, segments):
        self.sizes.append(sum(len(segment.tokens) for segment in segments))
        self._machine.spend(self._curve(self.sizes[-1]))
        return [self._logits(position + 1) for segment in segments for position in segment.outputs]

    def abort(self):
        pass

    def _logits(self, position):
        right = self._random.random() < self._accuracy(position)
        values = np.zeros(VOCABULARY, np.float32)
        values[(self._machine.text[position] + (not right)) % VOCABULARY] = self._lead(right)
        return HostLogits(values)


class Answer(Request):
    def __init__(self, machine, speculate, sampling_seconds):
        super().__init__(Input(machine.text[:PROMPT]), [PROMPT - 1])
        self.guess_until = len(machine.text) - 1 if speculate else 0
        self._machine, self._sampling_seconds = machine, sampling_seconds
        self.tokens, self.ended = list(self.prompt.tokens), threading.Event()

    def read(self, logits):
        self._machine.spend(self._sampling_seconds)
        if len(self.tokens) == PROMPT:
            self.first_token_at = self._machine.now
        self.tokens.append(int(logits[-1].largest(1)[0][0]))
        return self.tokens[-1] if len(self.tokens) < len(self._machine.text) else None

    def finish(self, error):
        self.error = error
        self.ended.set()


class Simulation:
    def __init__(self, curve, draft_cost=None, noise=0.0, sampling_seconds=0.0, **draft):
        self.machine = machine = Machine(noise)
        self.model = Oracle(machine, CURVES[curve])
        self.draft = Oracle(machine, lambda tokens: draft_cost * (0.9 + 0.1 * tokens), **draft)
        small = DraftModel(self.draft, CAPACITY, VOCABULARY) if draft_cost else None
        self.engine = Engine(self.model, CAPACITY, small, clock=lambda: machine.now)
        self._curve, self._sampling_seconds = CURVES[curve], sampling_seconds

    def seconds(self, text, speculate, count):
        self.machine.text = text
        answers = [Answer(self.machine, speculate, self._sampling_seconds) for _ in range(count)]
        self.engine.submit(answers)
        for answer in answers:
            assert answer.ended.wait(60)
            assert (answer.error, answer.tokens) == (None, text)
        return self.machine.now - answers[-1].first_token_at

    def speed_up(self, text, count=1):
        self.model.sizes.clear()
        self.draft.sizes.clear()
        guessing = self.seconds(text, True, count)
        self.sizes = self.model.sizes[1:]
        return self.seconds(text, False, count) / guessing


@pytest.mark.parametrize(("curve", "least"), [("free", 9), ("cpu", 4), ("tiles", 4)])
def test_copying_takes_as_many_guesses_as_pay(curve, least):
    simulation = Simulation(curve)
    assert simulation.speed_up(copying(600)) > least
    assert max(simulation.sizes) == 16


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("curve", CURVES)
def test_prose_is_no_slower(curve, noise):
    assert Simulation(curve, noise=noise).speed_up(prose(1500)) > (0.97 if noise else 0.99)


def test_right_guesses_are_given_up_where_checking_them_saves_nothing():
    simulation = Simulation("compute-bound")
    assert simulation.speed_up(copying(1000)) > 0.99
    assert set(simulation.sizes[-300:]) == {1}


def test_the_guesses_fill_a_tile_and_start_no_other():
    simulation = Simulation("tiles", draft_cost=0.01, accuracy=lambda _: 0.7)
    assert simulation.speed_up(prose(1500)) > 2.1  # three guesses give 2.53 tokens, for 1.03
    assert np.median(simulation.sizes) == 4


@pytest.mark.parametrize(("accuracy", "cost"), [(0.9, 0.05), (0.8, 0.1), (0.6, 0.1), (0.9, 0.35)])
def test_a_draft_comes_near_the_best_fixed_number_of_guesses(accuracy, cost):
    rates = [sum(accuracy**k for k in range(n + 1)) / (CURVES["cpu"](n + 1) + n * cost) for n in range(16)]
    simulation = Simulation("cpu", draft_cost=cost, accuracy=lambda _: accuracy)
    assert simulation.speed_up(prose(1500)) > 0.92 * max(rates) > 1


def test_a_draft_stops_at_a_guess_that_it_doubts():
    def speed_up(**lead):
        return Simulation("cpu", draft_cost=0.1, accuracy=lambda _: 0.8, **lead).speed_up(prose(1000))

    assert speed_up(lead=lambda right: 6 if right else 0.2) > 1.15 * speed_up()


@pytest.mark.parametrize(
    ("curve", "accuracy", "cost"), [("cpu", 0, 0.1), ("cpu", 0.35, 0.4), ("cpu", 1, 1.2), ("compute-bound", 0.8, 0.05)]
)
def test_a_draft_that_loses_costs_only_its_probes(curve, accuracy, cost):
    simulation = Simulation(curve, draft_cost=cost, accuracy=lambda _: accuracy)
    assert simulation.speed_up(prose(500)) > 0.97  # while its costs are learned
    for seed in (1, 2):  # probes take 1%, and up to four steps' worth that the request before has saved
        assert simulation.speed_up(prose(500, seed)) > 0.98


def test_a_draft_is_taken_up_again_when_it_starts_to_hit():
    simulation = Simulation("cpu", draft_cost=0.05, accuracy=lambda position: position > 300)
    assert simulation.speed_up(prose(1500)) > 1.5
    assert np.mean(simulation.sizes[100:200]) < 1.2


def test_a_draft_reads_no_right_guess_twice():
    simulation = Simulation("cpu", draft_cost=0.05)
    simulation.speed_up(prose(500))
    assert sum(simulation.draft.sizes) < 1.05 * (PROMPT + 500)


def test_sampling_is_no_cost_that_a_right_guess_saves():
    simulation = Simulation("cpu", draft_cost=0.7, accuracy=lambda _: 0.6, sampling_seconds=3)
    assert simulation.speed_up(prose(1000)) > 0.98


@pytest.mark.parametrize(("curve", "count", "least"), [("free", 12, 2.5), ("cpu", 2, 1.8), ("cpu", 12, 0.98)])
def test_a_batch_guesses_where_the_step_has_room(curve, count, least):
    assert Simulation(curve).speed_up(copying(300), count) > least


def test_costs_tell_the_machines_pace_from_a_steps_size():
    costs = StepCosts()
    for size, seconds in [(1, 50), (1, 1), (4, 90), (4, 2), (1, 1), (4, 2), (1, 30), *[(1, 3)] * 30]:
        costs.record(size, seconds)
    assert costs.seconds(1) == pytest.approx(3, rel=0.01)
    assert costs.seconds(4) == pytest.approx(6, rel=0.1)
    assert costs.seconds(1) < costs.seconds(2) < costs.seconds(4) < costs.seconds(100)


def test_a_size_that_once_seemed_slow_is_tried_again():
    costs = StepCosts()
    for size, seconds in [(1, 1), (1, 1), (2, 9), (2, 9)]:
        costs.record(size, seconds)
    assert costs.seconds(2) == pytest.approx(9)
    for _ in range(2 * FORGET_AFTER):
        costs.record(1, 1)
    assert costs.seconds(2) < 1.5
