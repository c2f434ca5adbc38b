"""Variables, loops and branches at run time. Python's own `for` and `if` act while a kernel is emitted."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from gemmule.backends.cpu.lang.function import builder, current
from gemmule.backends.cpu.lang.values import Index, Vec, const


class Var:
    """A value that loops and branches may change. It ends up in a register."""

    def __init__(self, initial: Vec) -> None:
        self._dtype, self._lanes = initial.dtype, initial.lanes
        self._slot = current().variables.alloca(initial.value.type)
        self.value = initial

    @property
    def value(self) -> Vec:
        return Vec(builder().load(self._slot, typ=self._dtype.llvm(self._lanes)), self._dtype, self._lanes)

    @value.setter
    def value(self, value: Vec) -> None:
        builder().store(value.value, self._slot)


@contextmanager
def repeat_while(condition: Callable[[], Vec]) -> Iterator[None]:
    emit = builder()
    test, body, after = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().value, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(after)


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Vec]:
    counter = Var(const(start))
    with repeat_while(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


@contextmanager
def when(condition: Vec) -> Iterator[None]:
    with builder().if_then(condition.value):
        yield


@contextmanager
def either(condition: Vec) -> Iterator[tuple[AbstractContextManager[None], AbstractContextManager[None]]]:
    """Yields the branch for true and the branch for false; enter both, in that order, and emit nothing outside them."""
    with builder().if_else(condition.value) as branches:
        yield branches
