"""llama.cpp's programs."""

import os
import subprocess
from pathlib import Path


def llama_cpp_continuation(path, prompt, tokens):
    """Greedy. llama-completion prints through a logging thread, which can lose or repeat a token as it exits."""
    program = Path(os.environ["GEMMULE_TEST_LLAMA_COMPLETION"]).with_name("llama-simple")
    command = [program, "-m", path, "-n", str(tokens), prompt]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.partition(prompt.encode())[2].removesuffix(b"\n")
