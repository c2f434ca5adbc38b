"""Ollama's store, and Kaggle."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURE, TOKENIZER
from helpers.costs import with_fixed_costs
from helpers.sbs import SBS
from helpers.vision import picture

import gemmule


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Adds a model to a store, laid out as `ollama create` does."""
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))
    (store / "blobs").mkdir(parents=True)

    def add(name, **layers):
        listed = []
        for kind, content in layers.items():
            digest = hashlib.sha256(content).hexdigest()
            (store / "blobs" / f"sha256-{digest}").write_bytes(content)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
        return manifest

    return add


def test_names_parameters_and_the_system_prompt(create, tmp_path):
    gemmule.convert(FIXTURE, path := tmp_path / "m.gguf")
    parameters = {
        "temperature": 2,
        "top_k": 5,
        "seed": 4,
        "num_predict": 9,
        "num_ctx": 99,
        "stop": ["<end_of_turn>"],
        "mirostat": 0,
    }
    layers = {"model": path.read_bytes(), "params": json.dumps(parameters).encode(), "system": b"Be brief."}
    create("registry.ollama.ai/library/tiny/latest", template=b"{{ range .Messages }}", **layers)
    create("hf.co/Org/Repo/Q8_0", model=path.read_bytes())

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    expected = gemmule.load(path).chat(messages, temperature=2, top_k=5, seed=4, max_tokens=9).tokens
    for name in ("ollama:tiny", "ollama:library/Tiny:latest"):
        model = gemmule.load(name)
        assert (model.chat("hi").tokens, model.context, model.tuned) == (expected, 99, True)
    assert gemmule.inspect("ollama:hf.co/org/repo:q8_0").context == 256
    with pytest.raises(gemmule.ModelFileError, match=r"has no tiny:1b.*tiny:latest.*ollama pull"):
        gemmule.load("ollama:tiny:1b")


def test_a_projector_layer(create, tmp_path):
    model, projector = (
        path.read_bytes()
        for path in map(tmp_path.joinpath, gemmule.convert(SBS / "tiny-paligemma1" / "hf", tmp_path / "m.gguf").files)
    )
    create("registry.ollama.ai/library/pali/latest", model=model, projector=projector)
    expected = gemmule.load(tmp_path / "m.gguf", mmproj=tmp_path / "mmproj-m.gguf").logits("a", images=[picture()])
    assert np.array_equal(gemmule.load("ollama:pali").logits("a", images=[picture()]), expected)


def test_bad_manifests(create):
    manifest = create("registry.ollama.ai/library/bad/latest", model=b"GGUF", adapter=b"x")
    with pytest.raises(gemmule.UnsupportedError, match="ADAPTER"):
        gemmule.load("ollama:bad")
    manifest.write_text('{"layers": [{"mediaType": "x.model", "digest": "../../secret"}]}')
    with pytest.raises(gemmule.ModelFileError, match="malformed"):
        gemmule.load("ollama:bad")


def test_kaggle(tmp_path, monkeypatch):
    (folder := tmp_path / "1" / "nested").mkdir(parents=True)
    shutil.copy(SBS / "tiny-gemma2" / "sfp.sbs", folder / "2b-it-sfp.sbs")
    shutil.copy(TOKENIZER, folder / "tokenizer.spm")
    monkeypatch.setattr(
        "kagglehub.model_download", lambda handle: str({"google/gemma/gemmaCpp/tiny": folder.parent}[handle])
    )
    assert gemmule.load("kaggle:google/gemma/gemmaCpp/tiny").family == "gemma2"
    with pytest.raises(gemmule.HubError, match="kaggle:google/other could not be downloaded"):
        gemmule.load("kaggle:google/other")
    monkeypatch.setitem(sys.modules, "kagglehub", None)
    with pytest.raises(gemmule.UnsupportedError, match=r"\.\[kaggle\]"):
        gemmule.load("kaggle:google/other")


def test_a_draft_layer(create, drafter, tmp_path):
    tiny = drafter("experts")
    model = gemmule.convert(tiny.model.folder, tmp_path / "m.gguf").files[0]
    layers = {"model": Path(model).read_bytes(), "draft": tiny.write_gguf(tmp_path / "d.gguf").read_bytes()}
    create("registry.ollama.ai/library/tiny/latest", **layers)
    with with_fixed_costs(gemmule.load("ollama:tiny", precision="float32")) as loaded:
        loaded.generate([2, 9, 8], max_tokens=3, temperature=0)
        assert loaded.status().guessed_tokens == 1
