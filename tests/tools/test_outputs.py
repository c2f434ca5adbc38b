"""Nothing is lost, whatever happens to a conversion."""

import errno
import subprocess
import sys

import pytest
from helpers import FIXTURE, copy_of

import gemmule


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["m.sbs", "m.gguf", "folder"])
def test_an_output_is_replaced_only_by_force_and_only_when_whole(tmp_path, name):
    out, seen = tmp_path / name, []
    result = gemmule.convert(FIXTURE, out, on_progress=lambda *counts: seen.append(counts))
    before = contents(tmp_path)
    assert seen[-1] == (result.byte_count,) * 2 == (sum(map(len, before.values())),) * 2
    with pytest.raises(gemmule.OutputError, match="--force"):
        gemmule.convert(FIXTURE, out)

    def fill_the_disk(done, total):
        if done > total // 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(gemmule.OutputError, match="No space left"):
        gemmule.convert(FIXTURE, out, quantize="f32", force=True, on_progress=fill_the_disk)
    assert contents(tmp_path) == before
    gemmule.convert(FIXTURE, out, quantize="f32", force=True)
    assert gemmule.inspect(out).tensor_types == {"F32": 41}
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("name", ["m.sbs", "folder"])
def test_a_kill_leaves_nothing_under_the_name_and_the_next_run_tidies_up(tmp_path, name):
    code = "import gemmule, os, sys; gemmule.convert(*sys.argv[1:], on_progress=lambda n, _: n > 9999 and os._exit(9))"
    assert subprocess.run([sys.executable, "-c", code, FIXTURE, tmp_path / name]).returncode == 9
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    gemmule.convert(FIXTURE, tmp_path / name)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


def test_the_source_and_other_folders_are_never_replaced(tmp_path):
    source = copy_of(FIXTURE, tmp_path / "outer" / "model")
    gemmule.convert(source, gguf := source / "m.gguf")
    (tmp_path / "link.gguf").symlink_to(gguf)
    (tmp_path / "outer" / "config.json").write_text("{}")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").write_text("precious")
    before = contents(tmp_path)
    for model, out, options in [
        (source, source, {}),
        (source, source.parent, {}),
        (gguf, source, {}),
        (gguf, tmp_path / "link.gguf", {}),
        (source, source / "model.safetensors", {"format": "gguf"}),
        (source, tmp_path / "new.sbs", {"metadata": source / "config.json"}),
        (source, tmp_path / "new.sbs", {"metadata": tmp_path / "new.sbs"}),
        (source, tmp_path / "photos", {}),
        (source, tmp_path / "nowhere" / "m.sbs", {}),
    ]:
        with pytest.raises(gemmule.OutputError):
            gemmule.convert(model, out, force=True, **options)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("out", "options", "cause"),
    [
        ("m.onnx", {}, "--format"),
        ("m.gguf", {"quantize": "sfp"}, "q4_0"),
        ("m.gguf", {"sbs_layout": "no-toc"}, "sbs_layout"),
    ],
)
def test_bad_options(tmp_path, out, options, cause):
    with pytest.raises(gemmule.OptionError, match=cause):
        gemmule.convert(FIXTURE, tmp_path / out, **options)
