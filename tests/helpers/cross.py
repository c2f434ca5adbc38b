"""A pytest plugin for qemu, where LLVM is ten times slower: the host's Python compiles the kernels for the guest."""

import os
import pickle
import subprocess
import sys
from unittest import mock

import llvmlite.binding as llvm
import pytest

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import LAYOUTS, Layout


class Sender(pickle.Pickler):
    def persistent_id(self, value):
        return value.name if isinstance(value, Layout) else None


class Receiver(pickle.Unpickler):
    def persistent_load(self, name):
        return LAYOUTS[name]


@pytest.fixture(scope="session", autouse=True)
def _compile_on_the_host():
    command, own = [os.environ["GEMMULE_TEST_HOST_PYTHON"], "-P", __file__], Compiler.object_code
    source = {"PYTHONPATH": "src"}  # this checkout's, whichever one is installed

    def object_code(compiler, emitter, symbol):
        if not isinstance(emitter, Kernel) or not emitter.body.__module__.startswith("gemmule."):
            return own(compiler, emitter, symbol)  # the thread pool and the tests' own kernels take the real path
        Sender(host.stdin).dump((compiler, emitter, symbol, llvm.get_process_triple()))
        host.stdin.flush()
        return pickle.load(host.stdout)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=source) as host:
        with mock.patch.object(Compiler, "object_code", object_code):
            yield


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        pickle.dump(Compiler.object_code(*Receiver(sys.stdin.buffer).load()), sys.stdout.buffer)
        sys.stdout.flush()
