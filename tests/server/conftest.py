import json
import shutil

import pytest
from helpers import FIXTURE
from helpers.masks import CAT, MASK
from helpers.server import Server

import gemmule

FOUND = f"{CAT}{MASK} cat ; <loc0100><loc0750><loc0500><loc1000> <b>dog</b> ;"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("server"))


@pytest.fixture(scope="session")
def server(vision, gemma4, decoder, tmp_path_factory):
    """Tiny random models. `finder` is a PaliGemma that a schema makes give the same boxes every time.

    `thinker` is a Gemma 4 that says ZZZ, as a thought if it is asked to think.
    """
    gemma3, paligemma = (json.dumps(str(vision(name).folder)) for name in ("gemma3", "paligemma2"))
    thinker = shutil.copytree(gemma4("unified").folder, tmp_path_factory.mktemp("thinker") / "model")
    opening = "{{ '<|channel>thought\\n' if enable_thinking }}"
    (thinker / "chat_template.jinja").write_text(
        "{{ messages[-1].content if messages[-1].content is string else '<|image|>' }}" + opening
    )
    letter = gemma4("unified").tokenizer.convert_tokens_to_ids("<0x5A>")
    (path := tmp_path_factory.mktemp("server") / "models.toml").write_text(f"""
        [[models]]
        name = "Tiny"
        source = {json.dumps(str(FIXTURE))}
        tuned = true
        context = 2048

        [[models]]
        name = "endless"
        source = {json.dumps(str(FIXTURE))}
        tuned = true
        context = 200000
        sampling = {{ ignore_eos = true }}

        [[models]]
        name = "seeing:4b"
        source = {gemma3}
        precision = "float32"

        [[models]]
        name = "org/pali"
        source = {paligemma}

        [[models]]
        name = "thinker"
        source = {json.dumps(str(thinker))}
        sampling = {{ temperature = 0, max_tokens = 3, logit_bias = {{ {letter} = 100 }} }}

        [[models]]
        name = "finder"
        source = {paligemma}
        sampling = {{ json_schema = {{ const = {json.dumps(FOUND)} }} }}
    """)
    with Server(
        path, "--mask-decoder", decoder[0], "--threads", 1, "--allow-origin", "https://*.good.example"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_model():
    """What the server calls Tiny."""
    with gemmule.load(FIXTURE, tuned=True, context=2048) as loaded:
        yield loaded
