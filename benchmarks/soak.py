"""A mixed load for ten minutes: chats, pictures, schemas, embeddings and clients that leave, on models that take turns.

python benchmarks/soak.py TEXT_MODEL VISION_MODEL EMBEDDER --memory BYTES

It fails on a 5xx other than a full queue's, a peak past --memory, or an answer that differs from the one given alone.
"""

import itertools
import json
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from common import parser_for
from served import Served, about, photo, serving

CHAT = "/v1/chat/completions"
SENTENCE = "the keeper wrote down the weather three times a day and sent it by boat to the harbour"
Case = tuple[str, dict[str, Any]]


def words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=count))


def chat(model: str, length: int, seed: int, **options: Any) -> Case:
    messages = [{"role": "user", "content": words(length, seed)}]
    return CHAT, {"model": model, "messages": messages, "max_tokens": 24, "temperature": 1, "seed": seed, **options}


def schema(seed: int) -> dict[str, Any]:
    properties = {f"field{seed}": {"type": "integer"}, "mood": {"enum": ["calm", "stormy"]}}
    return {"type": "object", "properties": properties, "required": list(properties)}


def cases() -> dict[str, list[Case]]:
    pictures = [photo(0, (6000, 1500)), photo(1, (1500, 6000)), photo(2, (4000, 1000), form="PNG")]
    return {
        "chat": [chat(model, length, seed) for seed in range(3) for model in ("text", "vision") for length in (9, 600)],
        "many answers": [chat("text", 20, seed, n=16, max_tokens=8) for seed in range(2)],
        "schema": [chat("text", 20, seed, json_schema=schema(seed)) for seed in range(16)],
        "picture": [(CHAT, about([each], model="vision")) for each in pictures],
        "embeddings": [
            ("/v1/embeddings", {"model": "embedder", "input": [words(40, 8 * seed + each) for each in range(8)]})
            for seed in range(4)
        ],
    }


def answer(response: Any) -> Any:
    content = response.json()
    return content.get("data") or [choice["message"] for choice in content["choices"]]


class Soak:
    def __init__(self, server: Served) -> None:
        self.server = server
        self.cases = cases()
        self.alone = {id(case): answer(server.timed(*case)[0]) for case in itertools.chain(*self.cases.values())}
        self.waits: dict[str, list[float]] = defaultdict(list)
        self.outcomes: Counter[str] = Counter()
        self.children_megabytes = 0.0

    def client(self, seed: int, until: float) -> None:
        choices = random.Random(seed)
        while time.monotonic() < until:
            (kind,) = choices.choices(list(self.cases), [8, 1, 4, 1, 3])
            case = choices.choice(self.cases[kind])
            if choices.random() < 0.15:
                with self.server.unread(case[0], case[1] | {"stream": True, "max_tokens": 2000}):
                    time.sleep(3 * choices.random())
                self.outcomes["left early"] += 1
                continue
            response, seconds = self.server.timed(*case)
            self.waits[kind].append(seconds)
            if response.status_code == 200:
                self.outcomes[
                    "the same as alone" if answer(response) == self.alone[id(case)] else "FAULT: differs"
                ] += 1
            else:
                self.outcomes["queue full" if "queue_full" in response.text else f"FAULT: {response.text}"] += 1

    def watch(self, until: float) -> None:
        while time.monotonic() < until:
            self.waits["/health"].append(self.server.timed("/health")[1])
            children = psutil.Process(self.server.pid).children()
            held = sum(each.memory_info().rss for each in children) / 1e6
            self.children_megabytes = max(self.children_megabytes, held)
            time.sleep(0.25)


def main() -> None:
    parser = parser_for(__doc__)
    for name in ("text", "vision", "embedder"):
        parser.add_argument(name)
    parser.add_argument("--memory", type=int, required=True)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "models.toml").open("w") as file:
            for name in ("text", "vision", "embedder"):
                source = getattr(arguments, name)
                source = str(Path(source).resolve()) if Path(source).exists() else source
                file.write(f'[[models]]\nname = "{name}"\nsource = {json.dumps(source)}\n')
        with serving(file.name, "--memory", arguments.memory, "--threads", arguments.threads) as server:
            soak = Soak(server)
            loads = server.log.read_text().count(" Loaded ")
            until = time.monotonic() + arguments.seconds
            with ThreadPoolExecutor(arguments.clients) as clients:
                running = [clients.submit(soak.client, seed, until) for seed in range(arguments.clients)]
                soak.watch(until)
                for each in running:
                    each.result()
            peak = server.megabytes()
            log = server.log.read_text()
    for kind, waits in soak.waits.items():
        print(f"| {kind} | {len(waits)} | {statistics.median(waits):.3f} s | {max(waits):.2f} s |")
    print(dict(soak.outcomes), f"{log.count(' Loaded ') - loads} loads")
    print(f"Peak {peak:.0f} of {arguments.memory / 1e6:.0f} MB; other processes {soak.children_megabytes:.0f} MB")
    if peak > arguments.memory / 1e6 or "Traceback" in log or any("FAULT" in each for each in soak.outcomes):
        raise SystemExit(f"The soak failed.\n{log[log.find('Traceback') :][:3000]}")


if __name__ == "__main__":
    main()
