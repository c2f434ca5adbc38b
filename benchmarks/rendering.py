"""The CPU time that rendering takes for each piece of an answer, which must not grow with the answer's length."""

import io
import time

from gemmule.cli.markdown.renderer import Renderer

PIECE_CHARACTERS = 4
SENTENCE = "A **prime** number has exactly *two* divisors, as `is_prime` checks. "
ANSWERS = {
    "paragraphs": ("", SENTENCE * 4 + "\n\n"),
    "one endless line": ("", SENTENCE),
    "code": ("```python\n", "def area(radius):\n    return 3.14 * radius**2  # of a circle\n"),
    "a table": ("| Name | Count |\n|---|---|\n", "| **primes** below ten | 4 |\n"),
}


def milliseconds_a_piece(start: str, repeated: str, pieces: int) -> float:
    text = start + repeated * (pieces * PIECE_CHARACTERS // len(repeated))
    renderer = Renderer(io.StringIO())
    began = time.process_time()
    for offset in range(0, len(text), PIECE_CHARACTERS):
        renderer.write(text[offset : offset + PIECE_CHARACTERS])
    renderer.close()
    return 1000 * (time.process_time() - began) / pieces


if __name__ == "__main__":
    for name, parts in ANSWERS.items():
        milliseconds_a_piece(*parts, 100)  # imports
        print(name, *(f"{milliseconds_a_piece(*parts, count):.2f} ms of {count}" for count in (500, 8000)), sep="; ")
