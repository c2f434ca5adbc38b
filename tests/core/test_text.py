"""Bytes to text."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmule.core.text import decode_text, is_unicode, open_text

TEXT = "Café “naïve” costs 5 € — Grüße"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_as_people_save_it(tmp_path, encoding):
    content = TEXT.encode(encoding)
    (tmp_path / "file").write_bytes(content)
    with open_text((tmp_path / "file").open("rb")) as file:
        assert decode_text(content) == file.read() == TEXT
    assert is_unicode(io.BytesIO(content)) == (encoding != "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("byte", "character"), [(b"\xe9", "é"), (b"\x92", "\u2019"), (b"\x81", "\ufffd")])
def test_one_bad_byte_spoils_nothing_else(encoding, byte, character):
    content = "Zoë 東京".encode(encoding) + byte + "東京 ë".encode()
    assert decode_text(content) == f"Zoë 東京{character}東京 ë"
    assert not is_unicode(io.BytesIO(content))


@given(st.binary(max_size=20))
def test_any_bytes_give_text(content):
    assert decode_text(b"text" + content).startswith("text")
    assert len(decode_text(content)) <= len(content)
