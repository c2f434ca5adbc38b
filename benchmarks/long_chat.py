"""How much of a chat that is ten times the context is read again, when its client resends all of it at every turn.

python benchmarks/long_chat.py MODEL
"""

import json
import random
import re
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import GEMMULE, parser_for

TURNS, CONTEXTS = 100, 10
SYSTEM = {"role": "system", "content": "You comment on what the user quotes."}
WORDS = re.findall(r"[a-z]+", (Path(__file__).parents[1] / "LICENSE").read_text().lower())


def post(url: str, body: dict[str, Any]) -> Any:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, json.dumps(body).encode()) as answer:
        return json.load(answer)


def reads(url: str, context: int) -> Iterator[int]:
    """The prompt tokens that each turn computes. Last, the tokens of the whole chat."""
    lengths = random.Random(0)
    share = CONTEXTS * context / TURNS
    messages = [SYSTEM]
    for _ in range(TURNS):
        start = lengths.randrange(len(WORDS) // 2)
        question = " ".join(WORDS[start : start + round(share * lengths.uniform(0.25, 0.75))])
        messages.append({"role": "user", "content": question})
        options = {"max_tokens": round(share / 2), "ignore_eos": True, "seed": 0, "truncation": "auto"}
        answer = post(f"{url}/v1/chat/completions", {"messages": messages, **options})
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        yield answer["usage"]["prompt_tokens"] - answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    yield post(f"{url}/v1/messages/count_tokens", {"messages": messages})["input_tokens"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=1024)
    arguments = parser.parse_args()
    options = ["--port", "0", "--tuned", "--context", str(arguments.context), "--threads", str(arguments.threads)]
    with subprocess.Popen([*GEMMULE, "serve", arguments.model, *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
            *computed, whole = reads(url, arguments.context)
        finally:
            server.terminate()
    read = sum(computed)
    print(f"{TURNS} turns, {whole:,} tokens, {whole / arguments.context:.1f} contexts")
    print(f"A turn adds {whole / TURNS:.0f} tokens and reads {read / TURNS:.0f}: {read / whole:.2f} times")
    print(f"The median turn reads {sorted(computed)[TURNS // 2]}, and the worst {max(computed)}")


if __name__ == "__main__":
    main()
