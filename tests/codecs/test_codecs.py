"""gemma.cpp's number formats, against its own output, and the scales of GGUF's."""

import numpy as np
import pytest
from helpers.ggufs import HALF_FIELDS, RARE_TYPES
from helpers.sbs import SBS
from hypothesis import given
from hypothesis import strategies as st

from gemmule.codecs import bf16, i8, nuq, sfp
from gemmule.codecs.formats import FORMATS

SFP, NUQ, I8 = (dict(np.load(SBS / "codecs" / f"{name}.npz")) for name in ("sfp", "nuq", "i8"))


def reader(data):
    return lambda offset, count: data[offset : offset + count]


def test_sfp():
    assert np.array_equal(sfp.decode(np.arange(256, dtype=np.uint8)), SFP["decode_table"])
    assert np.array_equal(sfp.encode(bf16.decode(SFP["bf16_bits"])), SFP["bf16_encoded"])
    assert np.array_equal(sfp.encode(SFP["f32_input"]), SFP["f32_encoded"])
    assert sfp.decode(sfp.encode(np.float32([1.95, -7]))).tolist() == [1.875, -1.875]


def test_nuq_and_i8_encode():
    assert np.array_equal(nuq.encode(NUQ["input"]), NUQ["encoded"])
    assert np.array_equal(i8.encode(I8["input"]), I8["encoded"])


@given(st.integers(0, 1279), st.integers(1, 1400))
def test_any_stretch_of_nuq_and_i8_decodes(start, count):
    for suffix in ("", "_2024"):
        encoded, decoded = NUQ[f"encoded{suffix}"], NUQ[f"decoded{suffix}"]
        expected = decoded[start : start + count]
        codes = nuq.to_sfp(reader(encoded), start, len(expected), len(decoded), tables_first=bool(suffix))
        assert np.array_equal(sfp.decode(codes), expected)
    expected = I8["decoded"][start // 2 :][:count]
    assert np.array_equal(i8.decode(reader(I8["encoded"]), start // 2, len(expected)), expected)


@pytest.mark.parametrize("tables_first", [False, True])
def test_the_two_layouts_of_nuq_are_told_apart_at_equal_length(tables_first):
    groups = NUQ["encoded"][: 4 * 144].reshape(4, 144)
    data = np.concatenate([groups[:, :16].ravel(), groups[:, 16:].ravel()]) if tables_first else groups.ravel()
    assert nuq.has_tables_first(reader(data), len(data), 1024) == tables_first


@pytest.mark.parametrize("name", [*HALF_FIELDS, *RARE_TYPES])
def test_scales_are_finite_where_the_gguf_package_gives_numbers(name):
    number_format, rng = FORMATS[name], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (1000, number_format.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(number_format.decode(blocks)).all(axis=1)
    if name == "mxfp4":  # the package reads the NaN as 2^128, and lets the two scales below it overflow
        is_finite = blocks[:, 0] != 255
    assert [number_format.has_finite_scales(block) for block in blocks] == is_finite.tolist()
    assert is_finite.all() == (name == "nvfp4")
