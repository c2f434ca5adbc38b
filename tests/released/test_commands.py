"""Scripts for release b2ea77c's commands and routes. They pass on that commit, and must never need a change."""

import json

import pytest
from helpers import FIXTURE, run_cli
from helpers.server import HI, Server, data_url
from released.stored import FOLDER, PICTURE

import gemmule

GGUF, PALIGEMMA = FOLDER / "gemma3.gguf", FOLDER / "paligemma2.sbs"
FILES = ["--mmproj", FOLDER / "mmproj-gemma3.gguf", "--lora", FOLDER / "gemma3-lora"]
SIZES = ["--quantize", "q8_0", "--precision", "float32", "--context", 512, "--device", "cpu"]
LOADING = [*FILES, *SIZES, "--tokenizer", FOLDER / "gemma3-folder" / "tokenizer.json", "--threads", 1]
SAMPLING = """--max-tokens 3 --temperature 0.8 --top-k 40 --top-p 0.9 --min-p 0.01 --seed 1 --stop never --ignore-eos
    --repetition-penalty 1.1 --repeat-last-n 8 --presence-penalty 0.1 --frequency-penalty 0.1 --logit-bias 300=10000
    --logprobs 2 --no-speculate --no-thinking --system Brief.""".split()  # noqa: SIM905


def output(*arguments):
    result = run_cli(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_run(tmp_path):
    more = ["--weights-cache", tmp_path / "cache", "--draft", GGUF, "--memory", "2GB", "--tuned", "--pan-and-scan"]
    done = json.loads(output("run", GGUF, "hi", "--image", PICTURE, "--json", *LOADING, *SAMPLING, *more))
    assert done["tokens"] == [300] * 3 and len(done["logprobs"][0]["top"]) == 2 and done["prompt_tokens"] > 49
    (tmp_path / "schema.json").write_text('{"enum": ["yes"]}')
    more = ["--config", FIXTURE / "config.json", "--base", "--raw", "--json-schema", tmp_path / "schema.json"]
    assert json.loads(output("run", FIXTURE, "hi", "--temperature", 0, *more)) == "yes"
    assert output("--version") == f"gemmule {gemmule.__version__}\n"


def test_batch(tmp_path):
    (tmp_path / "in.csv").write_text("id,word\na,cat\n")
    more = ["--prompt", "Spell {word}", "--retry-failed"]
    output("batch", GGUF, tmp_path / "in.csv", tmp_path / "out.jsonl", *more, *LOADING, *SAMPLING)
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["id"], row["finish_reason"], row["completion_tokens"], row["error"]) == ("a", "length", 3, None)


@pytest.mark.parametrize("command", ["detect", "segment"])
def test_boxes(tmp_path, decoder, command):
    more = ["--draw", tmp_path / "out.png", "--mask-decoder", decoder[0], "--max-tokens", 2]
    found = json.loads(output(command, PALIGEMMA, PICTURE, "cat", "dog", *more, *SIZES))
    assert (found["width"], found["height"], found["detections"]) == (90, 60, []) and (tmp_path / "out.png").is_file()


def test_convert_and_the_reports(tmp_path):
    more = ["--format", "hf", "--quantize", "f32", "--metadata", tmp_path / "m.csv", "--force", "--tuned"]
    assert "gemmule run " in output("convert", GGUF, tmp_path / "m", *more, *FILES)
    assert json.loads(output("inspect", GGUF, "--json", *FILES, *SIZES))["family"] == "gemma3"
    more = ["--against", tmp_path / "m", "--prompt", "hi", "--image", PICTURE, "--atol", 0.001, "--max-tokens", 2]
    assert json.loads(output("verify", GGUF, "--json", *more, *FILES))["ok"]
    more = ["--prefill", 8, "--decode", 2, "--runs", 1, "--depth", 32]
    assert json.loads(output("bench", GGUF, "--json", *more, *LOADING))["prefill_tokens"] == 8


def test_serve(tmp_path, decoder):
    table = f"source = {json.dumps(str(FOLDER / 'gemma3-folder'))}\nname = 'm'\nquantize = 'q8_0'\nstop = ['never']"
    (tmp_path / "models.toml").write_text(f"[[models]]\n{table}\nsampling = {{ max_tokens = 2, ignore_eos = true }}")
    flags = ["--host", "127.0.0.1", "--allow-host", "name", "--allow-origin", "https://example.org", "--max-queue", 8]
    with Server(tmp_path / "models.toml", PALIGEMMA, "--mask-decoder", decoder[0], *flags) as server:

        def post(path, **body):
            return server.http.post(path, json={"model": "m", **body}).raise_for_status().json()

        def get(path):
            return server.http.get(path).raise_for_status()

        assert post("/v1/chat/completions", messages=HI)["usage"]["completion_tokens"] == 2
        assert post("/v1/completions", prompt="hi", max_tokens=1)["choices"][0]["finish_reason"] == "length"
        assert post("/v1/responses", input="hi")["usage"]["output_tokens"] == 2
        assert post("/api/chat", messages=HI, stream=False)["eval_count"] == 2
        assert post("/api/generate", prompt="hi", stream=False, options={"num_predict": 1})["eval_count"] == 1
        assert "vision" in post("/api/show")["capabilities"]
        assert post("/detokenize", tokens=post("/tokenize", content="hi")["tokens"])["content"] == "hi"
        assert post("/apply-template", messages=HI)["prompt"].endswith("<start_of_turn>model\n")
        for path in ("/v1/detect", "/v1/segment"):
            image = data_url(gemmule.open_image(PICTURE))
            assert post(path, model="paligemma2", image=image, labels=["cat"], max_tokens=2)["width"] == 90
        assert [each["id"] for each in get("/v1/models").json()["data"]] == ["m", "paligemma2"]
        assert get("/v1/models/m").json()["id"] == "m"
        assert len(get("/api/tags").json()["models"]) == len(get("/api/ps").json()["models"]) == 2
        assert get("/api/version").json()["version"] and "gemmule_queue_length" in get("/metrics").text
        assert "<html" in server.http.get("/", headers={"Accept": "text/html"}).text and get("/web/chat.js").text
        assert server.http.post("/v1/embeddings", json={}).status_code == 501
