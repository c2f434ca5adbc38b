"""No dead ends: editing, trying again, a full context, a lost server, keys, and the keyboard."""

import io
import re

import numpy as np
import pytest
from helpers.page import Line, file_of, on_both_screens
from PIL import Image
from playwright.sync_api import expect


def texts(request):
    return [each["content"][-1]["text"] for each in request["messages"] if each["role"] == "user"]


@on_both_screens
def test_editing_and_regenerating_keep_the_earlier_versions(tab):
    tab.ask("One")
    tab.ask("Two")
    tab.choose("seeing:4b")
    assert texts(tab.sent_by(tab.button("Regenerate").last.click)) == ["One", "Two"]
    expect(tab.answers.last).to_contain_text(re.compile(r"2 / 2seeing:4b · \d tokens?"))
    tab.button("Earlier answer").click()
    expect(tab.answers.last).to_contain_text("1 / 2Tiny")

    tab.button("Edit").first.click()
    tab.page.get_by_label("Edited question").fill("Uno")
    assert texts(tab.sent_by(tab.button("Ask again").click)) == ["Uno"]
    expect(tab.questions).to_contain_text(["Uno2 / 2"])
    tab.button("Earlier question").click()
    expect(tab.page.locator(".bubble")).to_have_text(["One", "Two"])


@on_both_screens
def test_a_double_click_sends_and_the_stream_shows_its_speed_until_stopped(new_tab, server, screen):
    tab = new_tab().ready()
    tab.choose("endless")
    tab.prompt.fill("hi")
    tab.button("Send").dblclick(delay=20)
    expect(tab.answers).to_contain_text(re.compile(r"endless · [\d,]+ tokens · [\d.]+ tokens/s"))
    expect(tab.answers).to_have_attribute("aria-busy", "true")
    tab.button("Stop").click()
    expect(tab.answers).to_contain_text("Stopped.")
    # On a phone, focus would open the keyboard over the answer.
    assert tab.prompt.evaluate("(box) => box === document.activeElement") == (screen == "desktop")
    server.wait_until_idle()


@on_both_screens
def test_a_full_context_says_what_happened_and_offers_a_way_on(tab):
    tab.ask("~" * 1200)
    tab.ask("~" * 1200)
    expect(tab.answers.last).to_contain_text("no longer sees its first 2 messages")

    tab.ask("~" * 3000)
    expect(tab.answers.last.get_by_role("alert")).to_contain_text(re.compile("does not fit.*holds 2048 tokens"))
    expect(tab.button("Choose another model")).to_be_visible()
    tab.button("Edit the question").click()
    expect(tab.page.get_by_label("Edited question")).to_have_value("~" * 3000)
    tab.button("Cancel").click()
    assert [len(each) for each in texts(tab.ask("Short"))] == [1200, 1200, 5]
    expect(tab.answers.nth(2)).to_contain_text("The model is not shown this question.")

    tab.set_options(max_tokens="")
    tab.ask("~" * 2025)
    expect(tab.answers.last).to_contain_text("the model's context is full")
    tab.button("Start a new chat").click()
    expect(tab.questions).to_have_count(0)


@on_both_screens
def test_a_lost_server_is_told_and_found_again(new_tab, server):
    with Line(server.url) as line:
        tab = new_tab(line.url).ready()
        tab.choose("endless")
        tab.say("One")
        expect(tab.answers).to_contain_text("tokens/s")
        line.cut()
        expect(tab.answers.get_by_role("alert")).to_contain_text("broke off")
        expect(tab.answers.locator(".answer")).not_to_be_empty()
        expect(tab.notices).to_contain_text("connects again by itself")
        tab.set_options(max_tokens=2)
        tab.say("Two")
        expect(tab.answered(2)).to_contain_text("cannot be reached")

        line.is_cut = False
        expect(tab.notices).to_be_hidden()
        assert texts(tab.sent_by(tab.button("Retry").click)) == ["One", "Two"]
        expect(tab.answered(2)).to_contain_text("2 tokens")
        expect(tab.button("Earlier answer")).to_have_count(0)
    server.wait_until_idle()


@on_both_screens
def test_a_text_model_after_a_picture(tab):
    tab.choose("seeing:4b")
    tab.drop({"cat.png": file_of(Image.new("RGB", (60, 40)))})
    tab.ask("What is this?")
    tab.choose("Tiny")
    expect(tab.notices).to_contain_text("Tiny cannot take this chat's 1 picture")
    assert "image_url" not in str(tab.ask("And now?"))
    expect(tab.answers.last).to_contain_text(re.compile(r"Answered without 1 picture.*Tiny · \d token"))
    tab.button("Switch to seeing:4b").click()
    expect(tab.notices).to_be_hidden()
    assert "image_url" in str(tab.sent_by(tab.button("Regenerate").last.click))


@on_both_screens
def test_a_key_in_curly_quotes_is_asked_for_again_and_the_model_stays(new_tab, locked):
    tab = new_tab(locked.url)
    key = tab.page.get_by_label("API key")

    def enter(text):
        expect(key).to_be_focused()
        tab.page.keyboard.insert_text(text)
        tab.page.keyboard.press("Enter")

    enter(f"“{locked.key}”")
    expect(tab.notices).to_contain_text("without the quotation marks")
    tab.page.reload()
    enter(f" {locked.key} ")
    tab.ready().choose("translator:latest")

    tab.page.evaluate("async () => (await import('./web/client.js')).useKey('expired')")
    tab.say("Hi")
    expect(tab.answered(1)).to_contain_text("API key")
    enter(locked.key)
    expect(key).to_be_hidden()
    expect(tab.model).to_have_text("translator:latest")
    tab.set_options(source_lang_code="en", target_lang_code="pt")
    tab.sent_by(tab.button("Retry").click)
    assert texts(tab.ask("Again")) == ["Again"]
    expect(tab.answers).to_contain_text(["translator:latest · 2 tokens"] * 2)


@pytest.mark.parametrize("width", [1100, 340])
def test_by_keyboard_alone(new_tab, width):
    tab = new_tab().ready()
    tab.page.set_viewport_size({"width": width, "height": 640})
    keys = tab.page.keyboard

    def press(control, way="Shift+Tab"):
        tab.tab_to(control, way)
        keys.press("Enter")

    expect(tab.prompt).to_be_focused()
    press(tab.button("Options"))
    tab.tab_to(tab.page.get_by_label("Longest answer"))
    keys.type("3\n")
    press(tab.page.locator("#model"))
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        keys.press(key)
    expect(tab.model).to_have_text("seeing:4b")
    with tab.page.expect_file_chooser() as chooser:
        press(tab.button("Attach files"), "Tab")
    chooser.value.set_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"})
    press(tab.button("Remove a.txt"))
    expect(tab.prompt).to_be_focused()

    keys.type("One")
    tab.sent_by(lambda: press(tab.button("Send"), "Tab"))
    expect(tab.prompt).to_be_focused()
    tab.sent_by(lambda: press(tab.button("Regenerate")))
    expect(tab.prompt).to_be_focused()
    press(tab.button("Earlier answer"))
    expect(tab.answers).to_contain_text("1 / 2")
    expect(tab.button("Earlier answer")).to_be_focused()
    tab.tab_to(tab.prompt)
    keys.press("ArrowUp")
    assert texts(tab.sent_by(lambda: keys.type(" more\n"))) == ["One more"]
    expect(tab.prompt).to_be_focused()

    press(tab.button("Copy").first)
    assert tab.copied() == "One more"

    keys.press("Control+Shift+O")
    expect(tab.questions).to_have_count(0)
    keys.press("Control+k")
    press(tab.button("Manage One"), "Tab")
    expect(tab.page.get_by_label("Title")).to_be_focused()
    keys.type("Mine\n")
    expect(tab.titles).to_have_text(["Mine"])
    press(tab.titles)
    expect(tab.questions).to_contain_text(["One more"])
    expect(tab.prompt).to_be_focused()
    keys.press("Control+k")
    press(tab.button("Manage Mine"), "Tab")
    expect(tab.page.get_by_label("Title")).to_be_focused()
    press(tab.button("Delete"), "Tab")
    expect(tab.titles).to_have_count(0)


def test_a_wait_says_what_for_and_escape_ends_it(tab):
    # A model that takes its time, once.
    tab.page.evaluate("""() => {
        const real = fetch;
        window.fetch = (path, request) => {
            if (!path.endsWith("completions")) return real(path, request);
            window.fetch = real;
            return new Promise((_, reject) => request.signal.addEventListener("abort", reject));
        };
    }""")
    tab.drop({"a.txt": b"a", "b.txt": b"b"})
    tab.say("Compare")
    expect(tab.answers).to_contain_text(re.compile(r"Reading 2 text files…Tiny · \d+ s"))
    tab.page.keyboard.press("Escape")
    expect(tab.answered(1)).to_contain_text("Stopped.")
    tab.sent_by(tab.button("Retry").click)
    expect(tab.answers).to_contain_text(re.compile(r"Tiny · \d tokens? · [\d.]+ tokens/s"))


@pytest.mark.parametrize("screen", ["phone"])
def test_a_phone_shows_a_long_name_whole_in_light_and_dark(new_tab, server):
    name = "hf.co/some-organisation/gemma-3-27b-it-qat-GGUF:UD-Q4_K_XL"
    listed = {"data": [{"id": name, "capabilities": ["chat"], "context_length": 8192}]}
    tab = new_tab(f"{server.url}/health")
    tab.page.route("**/v1/models", lambda route: route.fulfill(json=listed))
    tab.page.goto(server.url)
    expect(tab.model).to_have_text(name)
    for control in (tab.model, tab.button("Chats"), tab.button("New chat"), tab.button("Send")):
        expect(control).to_be_in_viewport(ratio=1)
    assert tab.page.locator("html, #model").evaluate_all("(all) => all.every((e) => e.scrollWidth === e.clientWidth)")
    for scheme, is_bright in (("light", True), ("dark", False)):
        tab.page.emulate_media(color_scheme=scheme)
        assert (np.asarray(Image.open(io.BytesIO(tab.page.screenshot())).convert("L")).mean() > 128) == is_bright
    tab.model.click()
    expect(tab.page.get_by_role("dialog").get_by_text(name)).to_be_in_viewport(ratio=1)
    expect(tab.page.get_by_role("dialog")).to_contain_text("To pull more, start it without any.")
