"""Answers read as they were written, and never run."""

import random
import re
from html.parser import HTMLParser

from helpers.page import on_both_screens
from markdown_it import MarkdownIt
from playwright.sync_api import expect

RENDER = """async (texts) => {
    const { Markdown } = await import("./web/markdown.js");
    const rendered = (renderer, text) => {
        const node = document.createElement("div");
        node.append(...renderer.nodes(text).map((each) => each.cloneNode(true)));
        for (const code of node.querySelectorAll(".code")) code.replaceWith(code.lastChild);
        for (const each of node.querySelectorAll(".formula")) each.replaceWith(`⟨${each.textContent}⟩`);
        return node.innerHTML;
    };
    return texts.map((text) => {
        const growing = new Markdown();
        for (let end = 0; end < text.length; end += 11) growing.nodes(text.slice(0, end));
        return [rendered(new Markdown(), text), rendered(growing, text)];
    });
}"""

AS_WRITTEN = [
    "2*3*4 and a*b*c and (a+b)*(c+d)*e and 2 * 3 * 4",
    "x**2 + y**2, x**-1 * y**.5, f(*args, **kwargs)",
    r"C:\Users\me\.config and C:\Program Files\_old_\#1 and \\server\share\.git and %APPDATA%\.x and ..\.env",
    "snake_case_name, __init__.py, a.__dict__ and __len__()",
    "It costs $5 or $10, $5-$10, and $HOME/$USER",
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/v1/models)",
]
MEANT = {
    "**N**ational 这是**重点**内容": "<p><strong>N</strong>ational 这是<strong>重点</strong>内容</p>",
    "**so x**2 grows**": "<p><strong>so x**2 grows</strong></p>",
    "Run:\n    ```\n    a\n      b\n    ```\nDone.": "<p>Run:</p><pre><code>a\n  b</code></pre><p>Done.</p>",
    r"$a_1*b_2*c$, \(x^2\) and $ y=1 $": "<p>⟨a1∗b2∗c⟩, ⟨x2⟩ and ⟨y=1⟩</p>",  # noqa: RUF001
    "So\n$$\na\n- b\n=\nc\n$$\n\\[\nx\n\\]": "<p>So</p>⟨a−b=c⟩⟨x⟩",  # noqa: RUF001
    r"$\nonsense{x}$ `$a$`": r"<p><code>$\nonsense{x}$</code> <code>$a$</code></p>",
    "| a<br>b |\n|---|": "<table><thead><tr><th>a<br>b</th></tr></thead></table>",
}
COMMONMARK = [
    "__bold__ *a **b** c* ***both*** **a *b* c** ~~gone~~ \\*plain\\* &amp; `a*b*`",
    "1. Step\n   ```\n   if a < b:\n       c\n   ```\n2. Next\n   - inner\n\n     more",
    "Text\n\n    indented\n      code\n\n  ```\n  fenced\n  ```",
    "# Head\n\n> quote\n> - item\n\n---\n\n3. three\n4. four\n\nTitle\n===",
    "| A | B |\n|---|--:|\n| 1 \\| 2 | `x` |\n\n[l](https://example.com/a_(b)) [r][1]\n\n[1]: https://example.com",
    "````\n```\ninner\n```\n````\n\n```\nnever closed",
]
PIECES = [
    *"* ** _ __ ` ``` $ $$ \\ \\( \\) \\[ \\] [ ] ![ < > | # - 1. ~~ & <b> <script> <br> C:\\".split(),  # noqa: SIM905
    *(" ", " ", "\n", "\n", "\n\n", "    ", "\t", "\r\n", "|---|"),
]
TAGS = {"p", "br", "hr", "em", "strong", "s", "code", "pre", "ul", "ol", "li", "blockquote", "h1", "h2", "h3"}


class Outline(HTMLParser):
    """Tags, links and text, without the white space around them."""

    def __init__(self, html):
        super().__init__()
        self.parts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.parts.append((tag, {name: value for name, value in attributes if name in ("href", "start")}))

    handle_startendtag = handle_starttag

    def handle_endtag(self, tag):
        self.parts.append(f"/{tag}")

    def handle_data(self, data):
        self.parts += [data.strip()] if data.strip() else []


def rendered(tab, texts):
    """An answer looks the same whether it came whole or in pieces."""
    whole, grown = zip(*tab.page.evaluate(RENDER, list(texts)), strict=True)
    assert whole == grown
    return [each.replace(' dir="auto"', "") for each in whole]


def test_answers_read_as_written(tab):
    assert rendered(tab, AS_WRITTEN) == [f"<p>{text}</p>" for text in AS_WRITTEN]
    assert rendered(tab, MEANT) == list(MEANT.values())
    reference = MarkdownIt("js-default", {"breaks": True})
    for text, html in zip(COMMONMARK, rendered(tab, COMMONMARK), strict=True):
        assert Outline(html).parts == Outline(reference.render(text)).parts


def test_any_text_keeps_its_words_and_makes_only_plain_tags(tab):
    def soup(seed):
        choose = random.Random(seed).choice
        return "".join(f"{choose(PIECES)}{choose(PIECES)}{choose(('', f' word{index} '))}" for index in range(16))

    texts = [soup(seed) for seed in range(200)]
    for text, html in zip(texts, rendered(tab, texts), strict=True):
        assert set(re.findall(r"<(\w+)", html)) <= TAGS | {"table", "thead", "tbody", "tr", "th", "td"}, text
        # A fence's first line is not part of its code.
        words = re.findall(r"word\d+", re.sub(r"(```|~~~).*", "", text))
        assert all(word in html for word in words), text


def test_output_is_never_live_html_and_loads_nothing(tab, server):
    markup = '<img src=x onerror="document.title=1"><script>document.title=1</script> [a](javascript:document.title=1)'
    lure = f"{server.url}/lure"
    tex = rf"$\href{{{lure}}}{{x}}$ $\includegraphics{{{lure}}}$ $$x\tag{{1}}\label{{prompt}}\ref{{prompt}}$$"
    answer = tab.answered_with(f"{markup} ![b]({lure})\n\n{tex}\n\n```html\n{markup}\n```\n\n{'> ' * 3000}deep")
    expect(answer.locator("p").first).to_contain_text(markup)
    expect(answer.locator("pre")).to_have_text(markup)
    expect(answer).to_contain_text("> deep")
    assert tab.page.locator("#messages :is(img, script, i, [id], [href]:not(a))").count() == 0
    assert answer.locator("a[href]").all_inner_texts() == ["b"]
    assert tab.page.title() == "<i>hi</i> · gemmule" and "/lure" not in server.log


@on_both_screens
def test_code_and_formulas_are_drawn_and_copied(tab):
    code = "def f(x):\n    return x ** 2  # " + "long " * 40
    text = f"**Bold** {'word' * 90}\n\n```python\n{code}\n```\n\n```nonesuch\nsecond\n```\n\n$$\\frac{{a}}{{b}}$$"
    answer = tab.answered_with(text)
    expect(answer.locator(".code-keyword")).to_have_text(["def", "return"])
    above, below = (each.bounding_box() for each in answer.locator("mfrac > *").all())
    assert above["y"] + above["height"] <= below["y"]
    assert tab.page.locator("html, main").evaluate_all("(all) => all.every((e) => e.scrollWidth === e.clientWidth)")

    buttons = [*tab.button("Copy the code").all(), tab.button("Copy").last]
    for button, expected in zip(buttons, (code, "second", text), strict=True):
        button.click()
        assert tab.copied() == expected

    tab.page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true})")
    buttons[0].click()
    tab.page.evaluate("delete navigator.clipboard")
    assert tab.copied() == code
