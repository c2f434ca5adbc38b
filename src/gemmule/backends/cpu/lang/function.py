"""The function being emitted, which every word of the vocabulary appends to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

POINTER = ir.PointerType()


@dataclass
class Emission:
    builder: Any
    variables: Any  # a builder in the entry block, the only place where LLVM turns stack slots into registers
    fault_block: Any = None  # where a failed bounds check goes; None leaves the checks out


_emission: ContextVar[Emission] = ContextVar("emission")
current = _emission.get


def builder() -> Any:
    return _emission.get().builder


@contextmanager
def function(module: Any, name: str, pointers: int) -> Iterator[list[Any]]:
    """Emit `void name(pointer, ...)`, yielding its arguments."""
    emitted = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER] * pointers), name)
    emitted.attributes.add("nounwind")
    # Otherwise LLVM turns loops into calls of memset and memcpy, which nothing links. llvmlite's own `add`
    # refuses string attributes.
    set.add(emitted.attributes, '"no-builtins"')
    entry, body = emitted.append_basic_block(), emitted.append_basic_block()
    emission = Emission(ir.IRBuilder(body), ir.IRBuilder(entry))
    token = _emission.set(emission)
    try:
        yield list(emitted.args)
        emission.builder.ret_void()
        emission.variables.branch(body)
    finally:
        _emission.reset(token)


def check_bounds(report: Callable[[], None]) -> None:
    """From here on, an access outside its buffer runs what `report` emits and returns from the function."""
    emission = current()
    block = emission.builder.append_basic_block()
    with emission.builder.goto_block(block):
        report()
        emission.builder.ret_void()
    emission.fault_block = block
