"""The web page, in Chromium."""

import io
import json
import re
import shutil

import numpy as np
import pytest
from helpers import FIXTURE
from helpers.masks import IMAGE
from helpers.server import Server, encoded
from PIL import Image
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
expect.set_options(timeout=60_000)

SEND_FILE = """([kind, data]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "a.png", {type: "image/png"}));
    const options = {bubbles: true, clipboardData: transfer, dataTransfer: transfer};
    document.body.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, server):
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(server.url)
    expect(page.locator("#welcome-title")).to_have_text("Tiny")
    yield page
    page.close()
    assert not errors and all(url.startswith(("http://127.0.0.1:", "data:")) for url in requests)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answered_with(page, text):
    chunks = [{"choices": [{"delta": {"content": text[at : at + 7]}}]} for at in range(0, len(text), 7)]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    page.route("**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))
    say(page, "<i>hi</i>")
    expect(page.locator(".assistant")).to_have_attribute("aria-busy", "false")
    return page.locator(".answer")


def test_a_stream_shows_its_rate_and_can_be_stopped(page, server):
    page.get_by_label("Model").select_option("endless")
    say(page, "hi")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures")).to_contain_text("stopped")
    server.wait_until_idle()

    page.get_by_role("button", name="Options").click()
    page.get_by_label("Longest answer").fill("5")
    page.get_by_label("System prompt").fill("Be brief.")
    with page.expect_request("**/chat/completions") as sent:
        say(page, "more")
    assert [each["role"] for each in sent.value.post_data_json["messages"]] == ["system", "user", "assistant", "user"]
    expect(page.locator(".figures").last).to_contain_text("cut off")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_a_long_chat_goes_on_and_says_what_left(page):
    page.get_by_role("button", name="Options").click()
    page.get_by_label("Longest answer").fill("1")
    for turn in (1, 2):
        say(page, "~" * 1200)
        expect(page.locator(".assistant[aria-busy=false]")).to_have_count(turn)
    expect(page.get_by_text("no longer sees its first 2 messages")).to_be_visible()


def test_markdown(page):
    text = (
        "## Head\n**bold** *it* `a*b*` snake_case_name 2 * 3 * 4 [l](https://example.com/a_(b))\n\n"
        "3. one\n   - inner\n\n4. two\n\n> quote\n\n| A | B |\n|---|--:|\n| 1 | 2 |\n\n```py\nif a < b:\n    **c**"
    )
    answer = answered_with(page, text)
    expected = {
        "h2": ["Head"],
        "strong": ["bold"],
        "em": ["it"],
        "p code": ["a*b*"],
        "ol[start='3'] > li > p": ["one", "two"],
    }
    expected |= {"ol ul li": ["inner"], "blockquote": ["quote"], "td": ["1", "2"], "pre": ["if a < b:\n    **c**"]}
    assert {selector: answer.locator(selector).all_text_contents() for selector in expected} == expected
    assert answer.locator("a").get_attribute("href") == "https://example.com/a_(b)"


def test_output_is_never_live_html(page):
    markup = '<img src=x onerror="document.title=1"><script>document.title=1</script> [a](javascript:document.title=1)'
    answer = answered_with(page, f"{markup} ![b](http://127.0.0.1:1/b.png)\n\n" + "> " * 3000 + "*a " * 3000)
    expect(answer).to_contain_text(markup)
    assert page.locator("#messages :is(img, script, i, [href^=javascript])").count() == 0 and page.title() == "gemmule"


@pytest.mark.parametrize(("kind", "task"), [("drop", "segment"), ("paste", "detect")])
def test_boxes_and_masks_are_drawn_over_the_image(page, kind, task):
    page.get_by_label("Model").select_option("finder")
    page.evaluate(SEND_FILE, [kind, encoded(Image.new("RGB", IMAGE.size, "grey"))])
    expect(page.get_by_label("Remove this image")).to_have_count(1)
    say(page, f"{task} cat")
    canvas = page.get_by_label("Found: cat, <b>dog</b>")
    pixels = np.asarray(
        Image.open(io.BytesIO(canvas.screenshot())).convert("RGB").resize(IMAGE.size, Image.NEAREST), int
    )
    red = pixels[..., 0] - pixels[..., 1] > 40
    assert red[80, 198:202].any() and not red[:20].any() and not red[:, 205:].any()
    assert (0.2 < red[45:115, 5:195].mean() < 0.9) if task == "segment" else not red[45:115, 5:195].any()


def test_a_refused_message_returns_to_the_box(page):
    page.evaluate(SEND_FILE, ["drop", encoded(IMAGE)])
    expect(page.get_by_role("alert")).to_have_text("Tiny takes text only.")
    say(page, text := "~" * 12000 + "end")
    expect(page.get_by_role("alert")).to_contain_text("holds 2048 tokens")
    expect(page.get_by_label("Message")).to_have_value(text)


def test_a_phone_in_the_dark(page):
    page.set_viewport_size({"width": 340, "height": 640})
    answered_with(page, "word" * 90 + "\n```\n" + "code " * 90)
    for name in ("html", "main"):
        assert page.locator(name).evaluate("(node) => node.scrollWidth") == 340
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    for scheme, is_bright in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        assert (np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("L")).mean() > 128) == is_bright


def test_the_page_asks_for_the_api_key(page):
    with Server(FIXTURE, key="s3cret") as locked:
        page.goto(locked.url)
        for key, shown in (
            ("wrong", page.get_by_text("missing or wrong")),
            ("s3cret", page.get_by_role("heading", name="hf")),
        ):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(shown).to_be_visible()


def test_thoughts_are_shown_apart(page):
    expect(page.get_by_label("Think first")).to_be_hidden()
    page.get_by_label("Model").select_option("thinker")
    page.get_by_role("button", name="Options").click()
    page.get_by_label("Think first").check()
    say(page, "hi")
    expect(page.locator(".assistant")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".thought")).to_contain_text("ZZZ")
    expect(page.locator(".answer")).not_to_contain_text("ZZZ")
