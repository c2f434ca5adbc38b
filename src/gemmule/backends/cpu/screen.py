"""A copy of the output head in fewer bits, which proves that most rows cannot have one of the largest logits.

A row w is kept as q, the rounding of a = (w - centre) · stretch. The input x becomes y = x / stretch, rounded to r.
Then w·x = centre·x + q·r + (a - q)·r + a·(y - r). Cauchy-Schwarz bounds the last two terms by radius · reach, where

    radius = |a - q| + INPUT_ERROR · |a|        reach = max(|r|, |y - r| / INPUT_ERROR)

A margin covers float32's rounding. Any centre and stretch give a true bound; those that suit x give a tight one.
A Hadamard transform also mixes each strip of a and of y. It keeps their product, and evens out large columns.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.kernels import matmul, screening
from gemmule.backends.cpu.kernels.activations import Record, Rounding
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import BAND, STRIP, IntegerLayout, Layout
from gemmule.backends.cpu.kernels.screening import INPUT_ERROR, Square, Term
from gemmule.backends.cpu.memory import allocate
from gemmule.backends.cpu.ops import Machine
from gemmule.backends.cpu.plan import Call, Plan, Work
from gemmule.backends.cpu.weights import Matrix
from gemmule.core.logits import Floats

PIECE_BYTES = 48 << 20  # of the head, copied at a time, so that no answer pauses for long


@dataclass(frozen=True)
class Head:
    """The output head, with the buffers that it has in the decoder's plan."""

    matrix: Matrix
    cap: float | None
    rounding: Rounding | None
    tokens: NDArray[np.int64]
    x: Floats  # [token, column]
    rounded_x: NDArray[np.uint8]
    logits: Floats  # [token, row], padded to whole bands

    def before_cap(self, logit: float) -> float:
        """No more than any raw logit that is capped to this one or above."""
        if self.cap is None:
            return logit
        ratio = logit / self.cap - 1e-5  # the kernel's tanh is ten times as exact
        return -math.inf if ratio <= -1 else self.cap * math.atanh(min(ratio, 1 - 1e-5))

    def work(self, layout: Layout, bands: int) -> Work:
        multiplications = int(self.tokens[0]) * bands * BAND * self.matrix.strips * STRIP
        is_exact = layout == self.matrix.layout
        kind = (
            "int8" if isinstance(self.rounding, Record) or not is_exact else "bfloat16" if self.rounding else "float32"
        )
        return Work(bands * self.matrix.strips * layout.strip_bytes, multiplications, kind)


@dataclass(frozen=True)
class Design:
    layout: IntegerLayout
    centre: Floats
    stretch: Floats


def screen_bytes(matrix: Matrix, layout: Layout) -> int:
    return matrix.bands * matrix.strips * layout.strip_bytes


class Screen:
    """`grow` it until it `is_complete`. Then `run` fills `ceilings`, and leaves estimates in the head's logits."""

    def __init__(self, head: Head, design: Design, machine: Machine) -> None:
        matrix, layout = head.matrix, design.layout
        self._head = head
        self._design = design
        self._machine = machine
        self._packed = allocate(screen_bytes(matrix, layout))
        self._radii = np.zeros((matrix.bands, BAND), np.float32)
        self._bands_done = 0
        self._longest_row = 0.0
        # The most that float32 can lose in a sum of this length, as a share of its terms' magnitudes, twice over.
        self._margin = (matrix.strips * STRIP + 64) * 2.0**-23
        self._centre_length = float(np.linalg.norm(design.centre))
        self._terms = np.zeros((len(head.x), Term.SIZE), np.float32)
        self.ceilings = np.zeros((len(head.x), matrix.bands), np.float32)

        record = Record.of(machine.compiler.target, layout)
        records = allocate(len(head.x) * matrix.strips * record.size)
        side = (self._packed, np.zeros(self._radii.size, np.float32), 1.0)
        calls = [
            Call(
                Kernel.of(screening.shrink_input, seen_as=head.rounding, rounding=record),
                (head.x, design.centre, design.stretch, records, self._terms, head.tokens, matrix.strips),
            ),
            Call(
                Kernel.of(matmul.matmul, layout=layout, rounding=record, gate=None),
                (records, head.logits, head.tokens, matrix.bands, matrix.strips, *side, *side),
                label=f"matmul head's screen ({layout})",
                work=partial(head.work, layout, matrix.bands),
            ),
            Call(
                Kernel.of(screening.ceilings),
                (head.logits, self._radii, self._terms, self.ceilings, head.tokens, matrix.bands),
            ),
        ]
        self.plan = Plan(machine.compiler, machine.threads, calls)

    @property
    def is_complete(self) -> bool:
        return self._bands_done == self._head.matrix.bands

    def grow(self) -> None:
        matrix, design = self._head.matrix, self._design
        first = self._bands_done
        count = min(matrix.bands - first, max(1, PIECE_BYTES * matrix.bands // len(matrix.packed)))
        source, copy = (each.reshape(matrix.bands, -1)[first:] for each in (matrix.packed, self._packed))
        squares = np.zeros((count, Square.SIZE, BAND), np.float32)
        call = Call(
            Kernel.of(screening.copy_coarsely, old=matrix.layout, new=design.layout),
            (source, design.centre, design.stretch, copy, squares, count, matrix.strips, matrix.scale),
        )
        Plan(self._machine.compiler, self._machine.threads, [call]).run()
        lengths = np.sqrt(squares) + 1e-12  # squares of less than this would vanish
        error, stretched = lengths[:, Square.ERROR], lengths[:, Square.STRETCHED]
        self._radii[first : first + count] = error + INPUT_ERROR * stretched + 4 * self._margin * (error + stretched)
        # After a NaN or an infinity among the weights, the screen rules nothing out.
        longest = float(lengths[:, Square.WEIGHTS].max()) if np.isfinite(lengths).all() else math.inf
        self._longest_row = max(self._longest_row, longest)
        self._bands_done += count

    def is_finite(self, token: int) -> bool:
        """If not, it proves nothing. Any logit may then be a NaN."""
        return math.isfinite(self._longest_row + sum(self._terms[token].tolist()))

    def survivors(self, token: int, logit: float) -> NDArray[np.bool_]:
        """For each band, whether one of its rows may have this logit or a larger one."""
        terms = self._terms[token].tolist()
        slack = 2 * self._margin * terms[Term.LENGTH] * (self._longest_row + self._centre_length)
        least = np.float64(self._head.before_cap(logit) - terms[Term.CENTRE] - slack)
        is_below: NDArray[np.bool_] = self.ceilings[token] < least
        return ~is_below  # a NaN survives
