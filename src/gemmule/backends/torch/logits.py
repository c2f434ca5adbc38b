"""`Logits` that stay on a PyTorch device."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from gemmule.core.logits import Floats, Ids

SHARED_CANDIDATES = 256  # up to here, one search serves every row of a step
WEIGHT_UNIT = 2.0**40  # whole numbers add up exactly in any order, and not every device has float64


@dataclass
class StepLogits:
    rows: torch.Tensor
    _found: dict[int, tuple[Ids, Floats]] = field(default_factory=dict)

    def largest(self, count: int) -> tuple[Ids, Floats]:
        if count not in self._found:
            values, ids = self.rows.max(-1, keepdim=True) if count == 1 else self.rows.topk(count)
            self._found[count] = ids.cpu().numpy(), values.cpu().numpy()
        return self._found[count]


@dataclass
class TorchLogits:
    step: StepLogits
    row: int = 0

    @staticmethod
    def of(values: torch.Tensor) -> "TorchLogits":
        return TorchLogits(StepLogits(values[None]))

    @property
    def _values(self) -> torch.Tensor:
        return self.step.rows[self.row]

    def _put(self, array: Ids | Floats) -> torch.Tensor:
        return torch.from_numpy(array).to(self.step.rows.device)

    def __len__(self) -> int:
        return int(self.step.rows.shape[1])

    def take(self, ids: Ids | None = None) -> Floats:
        return np.asarray((self._values if ids is None else self._values[self._put(ids)]).cpu().numpy())

    def only(self, ids: Ids) -> "TorchLogits":
        return self.of(self._values[self._put(ids)])

    def replaced(self, ids: Ids, values: Floats) -> "TorchLogits":
        return self.of(self._values.index_copy(0, self._put(ids), self._put(values)))

    def largest(self, count: int) -> tuple[Ids, Floats]:
        logits = self if count <= SHARED_CANDIDATES else self.of(self._values)
        ids, values = logits.step.largest(count)
        return ids[logits.row], values[logits.row]

    def log_total(self, top: float) -> float:
        return float(self._values.logsumexp(0))

    def draw(self, top: float, temperature: float, top_p: float, min_p: float, random: Callable[[], float]) -> int:
        weights = ((self._values - top) / temperature).exp_().mul_(WEIGHT_UNIT).long()
        least = int(min_p * WEIGHT_UNIT)
        if top_p < 1:
            ordered = weights.sort(descending=True).values
            ends = ordered.cumsum(0)
            least = max(least, int(ordered[torch.searchsorted(ends, int(top_p * int(ends[-1])))]))
        ends = (weights * (weights >= least) if least else weights).cumsum(0)
        total = int(ends[-1])
        return int(torch.searchsorted(ends, min(total - 1, int(random() * total)), right=True))
