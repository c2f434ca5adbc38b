import json
import os

import pytest
from helpers import FIXTURE, copy_of, run_cli
from helpers.ggufs import write_gguf
from helpers.hub import Hub
from helpers.tiny import load_reference

import gemmule
from gemmule.core.errors import ModelFileError
from gemmule.sources.choice import DEFAULT_TAGS, choose_weights

RUN = ("--raw", "hello", "--max-tokens", 5, "--temperature", 0)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path):
    server = Hub()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
    server.cli = lambda *arguments, **more: run_cli(*arguments, env=environment | more)
    yield server
    server.stop()


def test_only_the_needed_files_are_fetched_and_then_work_offline(hub, tmp_path):
    folder = copy_of(FIXTURE, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    load_reference(FIXTURE).save_pretrained(folder, max_shard_size="700KB")
    needed = files_of(folder)
    hub.repos["org/tiny"] = needed | dict.fromkeys(
        ["README.md", "pytorch_model.bin", "x.gguf", "onnx/config.json"], b"x"
    )

    assert json.loads(hub.cli("inspect", "org/tiny", "--json").stdout)["layers"] == 3
    assert not any(name.endswith(".safetensors") for name in hub.downloads)

    online = hub.cli("run", "org/tiny", *RUN, TQDM_POSITION="-1")  # shows the bars without a terminal
    assert online.stdout == run_cli("run", folder, *RUN).stdout != ""
    assert sorted(hub.downloads) == sorted(needed)
    assert "100%" in online.stderr
    assert hub.cli("run", "org/tiny", *RUN, HF_HUB_OFFLINE="1").stdout == online.stdout
    hub.stop()
    assert hub.cli("run", "https://huggingface.co/org/tiny", *RUN).stdout == online.stdout
    assert "cannot be fetched" in hub.cli("run", "org/other", *RUN).stderr


def test_a_gguf_by_its_tag(hub, tiny, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    write_gguf(folder / "tiny-Q8_0.gguf", tiny("llama").reference, split_max_tensors=12)
    parts = {f"Q8_0/{name}": content for name, content in files_of(folder).items()}
    hub.repos["org/tiny-GGUF"] = parts | {"tiny-Q4_K_M.gguf": b"x", "mmproj-Q8_0.gguf": b"x"}
    assert "llama" in hub.cli("inspect", "org/tiny-GGUF:q8_0").stdout
    assert not hub.downloads
    assert hub.cli("run", "org/tiny-GGUF:q8_0", *RUN).returncode == 0
    assert sorted(hub.downloads) == sorted([*parts, "mmproj-Q8_0.gguf"])
    assert hub.cli("run", "org/tiny-GGUF:q8_0", *RUN, HF_HUB_OFFLINE="1").returncode == 0


def test_a_drafter_in_the_models_repository_or_in_its_own(hub, drafter, tmp_path):
    tiny = drafter("experts")
    gemmule.convert(tiny.model.folder, tmp_path / "m.gguf")
    needed = {"tiny-it-Q8_0.gguf": (tmp_path / "m.gguf").read_bytes()}
    needed["mtp-tiny-it-Q4_0.gguf"] = tiny.write_gguf(tmp_path / "d.gguf").read_bytes()
    hub.repos["org/tiny-GGUF"] = needed | {"MTP/mtp-tiny-it-BF16.gguf": b"x"}
    hub.repos["org/tiny-assistant"] = files_of(tiny.folder)

    assert "org/tiny-assistant" in hub.cli("inspect", "org/tiny-GGUF", "--draft", "org/tiny-assistant").stdout
    assert hub.downloads == ["config.json", "generation_config.json"]
    ran = hub.cli("run", "org/tiny-GGUF", *RUN, "--precision", "float32")
    assert ran.returncode == 0 and "drafter" not in ran.stderr
    assert sorted(hub.downloads[2:]) == sorted(needed)
    assert "mtp-tiny-it-Q4_0.gguf" in hub.cli("inspect", "org/tiny-GGUF", HF_HUB_OFFLINE="1").stdout


def test_gated_mistyped_and_unsupported_names(hub):
    hub.repos = {
        "org/gated": files_of(FIXTURE),
        "org/mamba": files_of(FIXTURE) | {"config.json": b'{"model_type": "mamba"}'},
    }
    hub.gated = {"org/gated"}
    for name, words in {"org/gated": "is gated", "org/gatde": "Check the spelling", "org/mamba": "'mamba'"}.items():
        result = hub.cli("run", name, "hello")
        assert result.returncode == 1
        assert words in result.stderr
        assert name == "org/mamba" or (name in result.stderr and "hf auth login" in result.stderr)
    assert hub.downloads == ["config.json"]


def test_tags_match_whole():
    files = ["m-BF16.gguf", "m-F16.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.gguf", "m-Q2_K_L.gguf", "m.Q2_K.gguf"]
    for tag, chosen in {None: 3, "f16": 1, "Q2_K": 5, "m-IQ4_XS.gguf": 2}.items():
        assert choose_weights("repo", files, tag, DEFAULT_TAGS) == [files[chosen]]
    with pytest.raises(ModelFileError, match=r"no GGUF tagged Q4_K\. .*m-BF16\.gguf"):
        choose_weights("repo", files, "Q4_K", DEFAULT_TAGS)
    with pytest.raises(ModelFileError, match="several GGUF files"):
        choose_weights("folder", files, None)
