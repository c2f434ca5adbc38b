"""Tries grammars in a process of their own, for which this file is the script.

Some schemas, such as a long chain of $ref, overflow llguidance's stack, and others keep it busy for minutes. Neither
may take a server down.
"""

import json
import subprocess
import sys
import threading
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 10
STACK_BYTES = 2 << 20  # less than the threads that later run the grammar have
LIMITS = LLParserLimits(verbose_errors=False)  # the verbose ones quote the user's text


class Fatal(str):
    """A fault that ended the trial."""


@lru_cache(maxsize=32)
def faults(grammars: tuple[str, ...]) -> tuple[str, ...]:
    """What is wrong with each Lark grammar; empty if nothing is. Those after a fatal fault share it."""
    command, given = [sys.executable, "-P", __file__], json.dumps(grammars).encode()
    try:
        printed = subprocess.run(command, input=given, capture_output=True, timeout=MAX_SECONDS).stdout
        last = Fatal("it is too deep, or has too many parts")
    except subprocess.TimeoutExpired as expired:
        printed, last = expired.stdout or b"", Fatal(f"it takes more than {MAX_SECONDS} seconds to prepare")
    found = [json.loads(line) for line in printed.split(b"\n")[:-1]]
    return (*found, *[last] * (len(grammars) - len(found)))


def _try_each() -> None:
    tokenizer = LLTokenizer("byte")
    for grammar in json.load(sys.stdin):
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        print(json.dumps(matcher.get_error()), flush=True)


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_try_each).start()
