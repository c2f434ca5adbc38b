"""Answers as pyte, a terminal emulator, shows them."""

import io
import random
import re

import pytest
from helpers.terminal import Terminal
from hypothesis import given, settings
from hypothesis import strategies as st

from gemmule.cli.answer import print_answer
from gemmule.cli.markdown import code, prose
from gemmule.cli.markdown.renderer import Renderer

ANSWER = """\
# Primes

A **prime** has *two* divisors, as `is_prime` checks and [this page](https://example.org/a_(b)) says.

1. First, a line that is long enough to go on under its own beginning.
   * ***nested***
7. Seventh
   ```python
   def f(x):
       '''Doubles
       for you.'''
       return 2*x**2  # **not bold**
   ```
> Quoted

| Name | Count |
|:--|--:|
| `a|b` | 2 |
| **long name** | 1000 |
---
Done"""
SHOWN = """\
Primes

A prime has two divisors, as is_prime checks and this page
(https://example.org/a_(b)) says.

1. First, a line that is long enough to go on under its own
   beginning.
   • nested
7. Seventh
   ── python ───────────────────────────
   def f(x):
       '''Doubles
       for you.'''
       return 2*x**2  # **not bold**
   ─────────────────────────────────────
│ Quoted

Name      │ Count
──────────┼──────
a|b       │     2
long name │  1000
────────────────────────────────────────
Done"""


@pytest.fixture(autouse=True)
def _colours(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")


def shown(text, step=3, columns=60, lines=12, file=None):
    terminal = file or Terminal(columns, lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.get_terminal_size", lambda _: (columns, lines))
        patch.setattr(terminal, "fileno", lambda: 1, raising=False)
        renderer = Renderer(terminal)
        for start in range(0, len(text), step):
            renderer.write(text[start : start + step])
        renderer.close()
    return terminal


@pytest.mark.parametrize(("step", "lines"), [(1, 12), (7, 3), (10_000, 40)])
def test_an_answer_looks_the_same_however_it_arrives(step, lines):
    terminal = shown(ANSWER, step, lines=lines)
    assert terminal.text == SHOWN
    assert terminal.text_that(lambda cell: cell.bold and cell.data != " ") == "PrimesprimenestedNameCountlongname"
    assert terminal.text_that(lambda cell: cell.italics) == "twonested"
    assert "for you." in terminal.text_that(lambda cell: cell.fg == "brown")
    assert terminal.screen.cursor.x == 0


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and a*b*c and 2 * 3 * 4",
        "x**2 + y**2 = z**2",
        "(a+b)*(c+d)*(e+f) and (*p)*(*q)",
        r"C:\Users\me\.config and \\server\share\*.txt and C:\_a_\[x]",
        "<b>bold</b> <div> List<int> a<b>c <!-- c --> &amp; &#65; <https://a.org> <loc0012>",
        "def f(*args, **kwargs): __init__ __name__ my_var_name _private",
        "*.py, *.txt and src/**/*.md /* comment */ SELECT COUNT(*), SUM(*)",
        "a[i](x) [red]rich[/red] :smile: [1]: note ~5 to ~~7~~",
        r"$a_1 * b_2$ \(x_i\) \[y\] \frac{1}{2}",
        "#include <x> #1",
        ">>> 1 + 1",
        "-5 and +3",
        "数量*单价*折扣",
        "**never closed and `neither",
        "    # indented *code*",
        "| no | table |",
    ],
)
def test_text_that_only_looks_like_markup_loses_nothing(text):
    assert shown(text, step=1, columns=100).text == text


@pytest.mark.parametrize(
    ("text", "plain", "bold"),
    [
        ("**Note:** (**a**), **b**'s **c**-like", "Note: (a), b's c-like", "Note:abc"),
        ("__two words__ and **2*3*4**.", "two words and 2*3*4.", "two words2*3*4"),
        ("这是**重点**内容，**“好”**的", "这是重点内容，“好”的", "重点“好”"),  # noqa: RUF001
        (r"2 \* 3, **.env** and **/etc** and **`x`**", "2 * 3, .env and /etc and x", ".env/etcx"),
    ],
)
def test_emphasis(text, plain, bold):
    terminal = shown(text)
    assert (terminal.text, terminal.text_that(lambda cell: cell.bold)) == (plain, bold)


WORDS = [f"w{number}" for number in range(400)]
TALL = {
    "a paragraph": " ".join(f"**{word}**" if index % 7 == 0 else word for index, word in enumerate(WORDS)),
    "one word": "".join(WORDS),
    "a list": "\n".join(f"- {word}" for word in WORDS),
    "code": "```python\n" + "\n".join(WORDS),
    "a line of code": "```python\n" + ", ".join(WORDS),
    "a table": "| a | b |\n|-|-|\n" + "\n".join(f"| {word} | x |" for word in WORDS),
}


@pytest.mark.parametrize("kind", TALL)
def test_an_answer_taller_than_the_screen_shows_once(kind):
    terminal = shown(TALL[kind], step=11, columns=30, lines=6)
    assert re.findall(r"w\d+", terminal.text.replace("\n", "")) == WORDS
    assert "*" not in terminal.text
    assert not re.search(r"\x1b\[(2J|2K|H|([5-9]|\d\d+)A)", terminal.received)  # no clearing, and nothing out of reach


@pytest.mark.parametrize("kind", TALL)
def test_the_work_grows_with_the_length_and_not_its_square(kind, monkeypatch):
    read = []
    styled, highlighted = prose.styled, code.CodeBlock.highlighted
    monkeypatch.setattr(prose, "styled", lambda text, *rest: read.append(len(text)) or styled(text, *rest))
    monkeypatch.setattr(
        code.CodeBlock,
        "highlighted",
        lambda self, line, whole: read.append(len(line)) or highlighted(self, line, whole),
    )

    def work(times):
        read.clear()
        text = TALL[kind] + TALL[kind].removeprefix("```python\n") * (times - 1)
        return len(shown(text, step=50, file=Sink()).getvalue()) + sum(read)

    assert work(4) < 3 * work(2)


class Sink(io.StringIO):
    pass


def test_words_show_before_their_line_ends():
    terminal = Terminal()
    renderer = Renderer(terminal)
    renderer.write("Some **bold** wor")
    assert terminal.text == "Some bold wor"
    before = terminal.received
    renderer.write("ds")
    assert terminal.received == before + "ds"


def test_code_can_be_copied():
    line = "\tprint(" + "1234567890, " * 12 + ")"
    assert line + "\n" in re.sub(r"\x1b\[[\d;]*m", "", shown(f"```python\n{line}\n```", step=1000).received)


FRAGMENTS = [
    "*",
    "**",
    "_",
    "`",
    "```",
    "\n",
    "\n\n",
    " ",
    "    ",
    "\t",
    "- ",
    "> ",
    "# ",
    "|",
    "|-|-|\n",
    "\\",
    "<",
    "[",
]


@settings(max_examples=60)
@given(st.integers(), st.integers(1, 9), st.integers(8, 50), st.integers(2, 9))
def test_no_letter_is_lost_or_repeated(seed, step, columns, lines):
    letters = "abcdefghij東京é"
    text = "".join(random.Random(seed).choices([*FRAGMENTS, *letters, "some words ", "x" * 30], k=90))
    assert sorted(filter(str.isalpha, shown(text, step, columns, lines).text)) == sorted(filter(str.isalpha, text))


def test_control_characters_are_shown_and_a_pipe_gets_the_exact_text(monkeypatch):
    text = "**a** \x1b[2J\x1b]0;title\x07\x9b1A\x08\r\n```\n\x1b[31m\n```\n"
    monkeypatch.setattr("sys.stdout", terminal := Terminal())
    print_answer(text, markdown=True)
    assert terminal.text.splitlines()[::2] == [r"a \x1b[2J\x1b]0;title\x07\x9b1A\x08", r"\x1b[31m"]
    assert not terminal.screen.title
    monkeypatch.setattr("sys.stdout", pipe := io.StringIO(newline=""))
    print_answer(text, markdown=True)
    assert pipe.getvalue() == text


def test_without_colours_code_keeps_its_backticks(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    terminal = shown("Run `ls`\n```python\nreturn 1\n```")
    assert terminal.text.startswith("Run `ls`") and not terminal.text_that(lambda cell: cell.fg != "default")
