"""What Unsloth's exports and Google's QAT releases have that transformers' own folders lack."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import TOKENIZER, copy_of, random_ids, scripted
from helpers.adapters import adapt
from helpers.ggufs import Type, add_vocabulary, random_rows, write_gguf
from helpers.tiny import Tiny, reference_logits
from helpers.vision import picture
from safetensors.torch import load_file, save_file
from sentencepiece import sentencepiece_model_pb2

import gemmule
from gemmule.sources.choice import choose_mmproj, choose_weights

IDS = random_ids(20)
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
TURNS = "{% for m in messages %}START{{ m.role }}\n{{ m.content }}END\n{% endfor %}STARTmodel{{ '\\n' }}"


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def assert_sees_as(tiny, folder):
    expected = tiny.logits(tiny.inputs(tiny.prompt("caption", 1), [picture()]))
    with gemmule.load(folder, precision="float32") as model:
        np.testing.assert_allclose(model.logits("caption", images=[picture()]), expected, rtol=0, atol=1e-3)


def test_a_merged_16_bit_folder_that_still_calls_itself_4_bit(vision, tmp_path):
    tiny = vision("gemma3")
    marks = {"unsloth_fixed": True, "unsloth_version": "2026.8.1", "torch_dtype": "bfloat16"}
    copy_of(tiny.folder, tmp_path, **marks, dtype=..., transformers_version=...)
    edit_json(tmp_path / "config.json", lambda config: config["text_config"].update(quantization_config=BITSANDBYTES))
    assert_sees_as(tiny, tmp_path)


@pytest.mark.parametrize(
    ("renamed", "start", "end"),
    [
        ({1: "<end_of_turn>", 5: "<eos>"}, "<start_of_turn>", "<end_of_turn>"),
        ({1: "<|im_end|>", 4: "<|im_start|>"}, "<|im_start|>", "<|im_end|>"),
    ],
    ids=["swapped", "chatml"],
)
def test_templates_that_give_the_end_of_a_turn_the_id_of_eos(tiny, tmp_path, renamed, start, end):
    """Unsloth renames the pieces in both of the tokenizer's files, and exports GGUF with a template that lacks BOS."""
    source, template = tiny("gemma3-plain"), TURNS.replace("START", start).replace("END", end)
    proto = sentencepiece_model_pb2.ModelProto.FromString(TOKENIZER.read_bytes())
    for token, piece in renamed.items():
        proto.pieces[token].piece = piece
    folder = copy_of(source.folder, tmp_path / "m")
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    options = {"eos_token": end, "extra_special_tokens": [start], "chat_template": "{{ bos_token }}" + template}
    tokenizer = transformers.GemmaTokenizer.from_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "the keeper"}])["input_ids"]
    assert expected[:2] == [2, 4] and expected.count(1) == 1

    def vocabulary(writer):
        add_vocabulary(writer, folder / "tokenizer.model")
        writer.add_chat_template(template)

    for path in (folder, write_gguf(tmp_path / "m.gguf", source.reference, vocabulary=vocabulary)):
        with gemmule.load(path) as model:
            assert model.tokenize_chat("the keeper") == expected
            reply = model.chat("the keeper", **scripted(model, [300, 1, 301]))
            assert reply.text.strip() == model.detokenize([300]).strip()


def test_a_lora_inside_gemma_4s_clipped_layers(gemma4, tmp_path):
    tiny = gemma4("e2b")
    base = transformers.AutoModelForImageTextToText.from_pretrained(tiny.folder, attn_implementation="eager")
    adapted = adapt(base, tmp_path, target_modules=r".*vision.*proj\.linear|.*language.*\.(q|k|v|o|gate|up|down)_proj")
    edit_json(tmp_path / "adapter_config.json", lambda config: config.update(auto_mapping={"unsloth_fixed": True}))
    inputs = tiny.inputs("<|image|>the keeper", [picture()])
    with gemmule.load(tmp_path, precision="float32") as model:
        logits = model.logits("the keeper", images=[picture()])
    np.testing.assert_allclose(logits, tiny.logits(*inputs, adapted.base_model.model), rtol=0, atol=1e-3)


def test_fused_experts_in_bitsandbytes_are_unsupported(gemma4, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    path = copy_of(gemma4("experts").folder, tmp_path, quantization_config=BITSANDBYTES) / "model.safetensors"
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        tensors[name], state = bnb.functional.quantize_4bit(tensors[name], quant_type="nf4")
        tensors |= {f"{name}.{part}": each.clone() for part, each in state.as_dict(packed=True).items()}
    save_file(tensors, path)
    with pytest.raises(gemmule.UnsupportedError, match="the layout of the experts"):
        gemmule.inspect(tmp_path)


@pytest.mark.parametrize(
    "files", [["tuned.Q8_0.gguf", "tuned.BF16-mmproj.gguf"], ["gemma-3-4b-it-q4_0.gguf", "mmproj-model-f16-4B.gguf"]]
)
def test_the_names_of_their_ggufs(files):
    assert choose_weights("org/repo", files, None) == files[:1]
    assert choose_mmproj(files, files[0]) == files[1]


def test_the_config_of_an_unquantized_qat_release(vision, tmp_path):
    """It has the keys of transformers 4.51, and its ends of generation beside the text's config."""
    tiny = vision("gemma3")
    copy_of(tiny.folder, tmp_path, eos_token_id=[1, 5], dtype=..., torch_dtype="bfloat16")

    def older(config):
        text = config["text_config"]
        for key in ("rope_parameters", "layer_types", "_sliding_window_pattern", "bos_token_id", "eos_token_id"):
            text.pop(key, None)
        text.update(rope_theta=1000000, rope_local_base_freq=10000, rope_scaling={"factor": 8.0, "rope_type": "linear"})
        text.update(sliding_window_pattern=6, cache_implementation="hybrid", attn_logit_softcapping=None)

    edit_json(tmp_path / "config.json", older)
    assert_sees_as(tiny, tmp_path)


def test_a_qat_gguf_with_a_float16_table_and_the_keys_of_a_tower_that_it_lacks(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 96, "head_dim": 32, "query_pre_attn_scalar": 32}
    reference = Tiny.build("gemma3", tmp_path / "m", **sizes, vocab_size=512).reference
    random = np.random.default_rng(0)

    def encode(name, parameter):
        kind = "f16" if "embed" in name else "q4_0"
        stored, values = random_rows(kind, *parameter.shape, random, spread=parameter.shape[1] ** -0.5)
        parameter.data = torch.tensor(values)
        return stored, Type[kind.upper()]

    def edit(writer, _):
        for key, value in {"mm.tokens_per_image": 256, "vision.block_count": 27, "vision.image_size": 896}.items():
            writer.add_uint32(f"gemma3.{key}", value)

    with gemmule.load(write_gguf(tmp_path / "m.gguf", reference, encode, edit), precision="float32") as model:
        np.testing.assert_allclose(model.logits(IDS), reference_logits(reference, IDS), rtol=0, atol=1e-3)
        with pytest.raises(gemmule.GemmuleError, match="mmproj"):
            model.logits("caption", images=[picture()])
