"""What differs from one operating system to another. No PyTorch is needed, so Wine can run this."""

import json
import subprocess
import sys
import urllib.request

import pytest
from helpers import FIXTURE, run_cli

import gemmule

SHORT = ("--max-tokens", 4, "--temperature", 0)


def start(*arguments):
    command = [sys.executable, "-m", "gemmule", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.parametrize("prompt", ["*", '~ $$x^2$$ %PATH% $PATH "é" 東京'])
def test_arguments_arrive_as_typed(model, prompt):
    printed = json.loads(run_cli("run", FIXTURE, "--raw", prompt, "--json", *SHORT).stdout)
    expected = model.generate(prompt, max_tokens=4, temperature=0)
    assert (printed["prompt_tokens"], printed["tokens"]) == (expected.prompt_tokens, expected.tokens)


def test_waiting_on_a_pipe_is_said(model):
    with start("run", FIXTURE, "--raw", "Hi", "--json", *SHORT) as process:
        assert b"Waiting for piped input" in process.stderr.readline()
        printed, _ = process.communicate(b"there\r\n")
    assert json.loads(printed)["prompt_tokens"] > len(model.tokenize("Hi"))


def test_convert_replaces_a_file_and_batch_resumes(tmp_path):
    gguf, rows, out = (tmp_path / name for name in ("modèle 1.gguf", "rows.csv", "out.jsonl"))
    gemmule.convert(FIXTURE, gguf)
    assert run_cli("convert", FIXTURE, gguf, "--force").returncode == 0
    for count in (1, 2):
        rows.write_text("prompt\r\n" + "Hello\r\n" * count, "utf-16", newline="")
        assert run_cli("batch", gguf, rows, out, "--raw", *SHORT).returncode == 0
    assert [json.loads(line)["id"] for line in out.read_bytes().splitlines()] == [1, 2]


def test_the_server_answers_any_origin_when_told_so():
    with start("serve", FIXTURE, "--port", 0, "--allow-origin", "*") as process:
        try:
            address = next(word for line in process.stderr for word in line.decode().split() if "http://" in word)
            body = json.dumps({"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}).encode()
            headers = {"Origin": "https://example.org", "Content-Type": "application/json"}
            request = urllib.request.Request(f"{address}/v1/completions", body, headers)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                assert json.load(response)["usage"]["completion_tokens"] == 2
        finally:
            process.kill()


def test_doctor():
    result = run_cli("doctor", "--device", "cpu")
    assert result.returncode == 0
    rows = {line[:16].strip(): line[16:].strip() for line in result.stdout.splitlines()}
    assert {"CPU", "Target", "Threads", "Memory", "Kernel cache"} <= rows.keys()
    assert rows["Self-test"].startswith("cpu passed")
