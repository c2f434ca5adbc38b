"""Designing the output head's screen from the model's own first steps."""

from dataclasses import dataclass

import numpy as np

from gemmule.backends.cpu.kernels import rows
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import BAND, LAYOUTS, STRIP, IntegerLayout
from gemmule.backends.cpu.kernels.screening import INPUT_ERROR
from gemmule.backends.cpu.ops import Machine
from gemmule.backends.cpu.plan import Call, Plan
from gemmule.backends.cpu.screen import Design, Head
from gemmule.core.logits import Floats, HostLogits

USUAL_ERRORS = {"q4_0": 0.086, "q5_0": 0.043, "q8_0": 0.006}  # what rounding takes from a row, as a share of its length
OTHER_TEXT = 1.15  # how much looser the bound is on text that it was not designed for
SAMPLED_ROWS = 1024
EXAMPLES = 8


@dataclass(frozen=True)
class _Example:
    x: Floats
    band_maxima: Floats
    least_wanted: float  # the lowest logit that the sampler asked for


class Calibration:
    def __init__(self, head: Head, steps: int) -> None:
        self.steps = steps
        self._head = head
        self._seen = 0
        self._square_x = np.zeros(head.x.shape[1], np.float32)
        self._examples: list[_Example] = []

    @property
    def is_complete(self) -> bool:
        return self._seen == self.steps

    def observe(self, wanted: int) -> None:
        """The head holds all of a step's logits, of which the sampler asked for this many."""
        head = self._head
        x, logits = head.x[0], head.logits[0]
        if not np.abs(x).max() < 1e15:  # its square must stay finite
            return
        self._seen += 1
        self._square_x += x * x
        if self._seen % max(1, self.steps // EXAMPLES) == 0:
            _, largest = HostLogits(logits).largest(min(wanted, len(logits)))
            maxima = logits.reshape(-1, BAND).max(axis=1)
            if head.cap:
                maxima = head.cap * np.arctanh(np.clip(maxima / head.cap, -1 + 1e-5, 1 - 1e-5))
            self._examples.append(_Example(x.copy(), maxima, head.before_cap(float(largest[-1]))))

    def best_design(self, machine: Machine) -> tuple[Design, float]:
        """With the bytes that a step is then expected to read, as a share of the head's."""
        sample = self._sampled_rows(machine)
        spread = sample.std(axis=0)
        # This makes the product of the two lengths least. The floor keeps an idle column from ruining it later.
        x_size, row_size = (
            np.maximum(size, size.mean() / 8 + 1e-12) for size in (np.sqrt(self._square_x / self._seen), spread)
        )
        stretch = np.sqrt(x_size / row_size).astype(np.float32)
        row_length = float(np.linalg.norm(spread * stretch))

        def cost(name: str) -> float:
            radius = (USUAL_ERRORS[name] + INPUT_ERROR) * row_length * OTHER_TEXT
            survivors = [
                np.mean(each.band_maxima + radius * np.linalg.norm(each.x / stretch) >= each.least_wanted)
                for each in self._examples
            ]
            return LAYOUTS[name].strip_bytes / self._head.matrix.layout.strip_bytes + float(np.mean(survivors))

        best = min(USUAL_ERRORS, key=cost)
        layout = LAYOUTS[best]
        assert isinstance(layout, IntegerLayout)
        return Design(layout, sample.mean(axis=0), stretch), cost(best)

    def _sampled_rows(self, machine: Machine) -> Floats:
        matrix = self._head.matrix
        ids = np.linspace(0, matrix.rows - 1, SAMPLED_ROWS).astype(np.int32)
        out = np.zeros((len(ids), matrix.strips * STRIP), np.float32)
        arguments = (ids, matrix.packed, out, out, np.array([len(ids)], np.int64), matrix.strips, matrix.scale)
        Plan(machine.compiler, machine.threads, [Call(Kernel.of(rows.embed, layout=matrix.layout), arguments)]).run()
        return out
