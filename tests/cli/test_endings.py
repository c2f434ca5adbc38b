"""Signals and closed streams end a command with no traceback."""

import os
import signal
import subprocess
import sys

import httpx2
import pytest
from helpers import FIXTURE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and a shell")

# The program, which signals itself as it imports a module or opens a file, so that no test depends on timing.
SIGNALLED = """
import os, runpy, sys, threading, time
number, moment, manner = int(sys.argv.pop(1)), [sys.argv.pop(1)], sys.argv.pop(1)

def signal(*_):
    os.kill(os.getpid(), number)
    time.sleep(200)

def trap(event, arguments):
    if event not in ("import", "open"):
        return
    is_loading = threading.current_thread() is not threading.main_thread()
    if moment != ["a load" if is_loading else os.path.basename(str(arguments[0]))]:
        return
    moment.clear()
    if manner == "in a finalizer":
        type("Doomed", (), {"__del__": signal})()
        for _ in range(20_000):
            time.sleep(0.01)
    try:
        signal()
    except KeyboardInterrupt:
        if manner != "disguised":
            raise
    raise ImportError("as an extension module reports it")

sys.addaudithook(trap)
runpy.run_module("gemmule", run_name="__main__")
"""
SERVE = ("serve", FIXTURE, "--port", 0)
RUN = ("run", FIXTURE, "Hi", "--raw", "--max-tokens", 2, "--temperature", 0)


def finished(*command, **options):
    return subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, timeout=150, **options
    )


@pytest.mark.parametrize(
    ("command", "number", "moment", "manner", "status"),
    [
        (SERVE, signal.SIGINT, "numpy", "plain", -signal.SIGINT),
        (SERVE, signal.SIGTERM, "numpy", "plain", -signal.SIGTERM),
        (SERVE, signal.SIGINT, "fastapi", "plain", 0),
        (SERVE, signal.SIGTERM, "fastapi", "plain", 0),
        (SERVE, signal.SIGTERM, "a load", "plain", 0),
        (RUN, signal.SIGINT, "model.safetensors", "disguised", 130),
        (RUN, signal.SIGINT, "model.safetensors", "in a finalizer", 130),
    ],
)
def test_a_signal_while_it_imports_or_loads(command, number, moment, manner, status):
    result = finished(sys.executable, "-c", SIGNALLED, int(number), moment, manner, *command)
    assert result.returncode == status
    assert [line for line in result.stderr.splitlines() if "Serving" not in line] == []


@pytest.mark.parametrize(("grace", "second"), [(0, None), (1000, signal.SIGINT)])
def test_sigterm_in_an_answer_that_does_not_end(grace, second):
    code = f"import gemmule.__main__, gemmule.server.process as p; p.GRACE_SECONDS = {grace}; gemmule.__main__.main()"
    command = [sys.executable, "-c", code, *map(str, SERVE), "--context", "500000", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(word for line in server.stderr for word in line.split() if word.startswith("http://"))
            body = {"prompt": "a", "ignore_eos": True, "stream": True}
            with httpx2.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=150) as response:
                lines = response.iter_lines()
                assert next(lines).startswith("data: ")
                server.terminate()
                assert any("Stopping" in line for line in server.stderr)
                if second:
                    server.send_signal(second)
                with pytest.raises(httpx2.TransportError):  # the client can tell that it was cut off
                    list(lines)
            assert "Traceback" not in server.stderr.read()
            assert server.wait(150) == 0
        finally:
            server.kill()


def redirected(command, redirection):
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    shell = ("sh", "-c", f'exec "$@" {redirection}', "sh")
    return finished(*shell, sys.executable, "-m", "gemmule", *command, stdout=subprocess.PIPE, env=environment)


@pytest.mark.parametrize("command", [RUN, ("list", "--json"), ("--help",)])
def test_a_result_that_cannot_be_printed_is_an_error(command):
    result = redirected(command, ">&-")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "stdout is closed" in result.stderr


def test_it_needs_neither_stdin_nor_stderr(model):
    result = redirected(RUN, "<&- 2>&-")
    expected = model.generate("Hi", max_tokens=2, temperature=0).text
    assert (result.returncode, result.stdout.strip()) == (0, expected.strip())


def test_a_reader_that_left_before_the_last_flush():
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    result = finished(sys.executable, "-m", "gemmule", "list", "--json", stdout=writer, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")
