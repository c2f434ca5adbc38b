"""Our writer of SentencePiece models, against the libraries that read them."""

import numpy as np
from helpers import DATA, TOKENIZER, run_python
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

import gemmule
from gemmule.tokenizer.sentencepiece_proto import Piece, PieceType, append_pieces, bpe_model, read_pieces


def test_a_written_model_has_its_pieces_and_options():
    texts = [b"a", "▁é".encode(), b"x" * 120, b"y" * 20_000, b"\xff"]  # lengths of one to three bytes, and no UTF-8
    scores, types = np.float32([0, -1.5, 2, -3, 4]), np.int32([1, 2, 3, 4, 6])
    written = bpe_model(texts, scores, types, byte_fallback=True, space=False)
    assert read_pieces(written) == list(zip([t.decode(errors="replace") for t in texts], scores, types, strict=True))
    model = ModelProto.FromString(written)
    assert model.trainer_spec.model_type == TrainerSpec.BPE and model.trainer_spec.byte_fallback
    assert not model.normalizer_spec.add_dummy_prefix and not model.normalizer_spec.remove_extra_whitespaces


def test_appended_pieces_follow_the_models_own():
    added = Piece("<new>", 0.0, PieceType.USER_DEFINED)
    model = append_pieces(TOKENIZER.read_bytes(), [added])
    assert read_pieces(model) == [*read_pieces(TOKENIZER.read_bytes()), added]
    assert SentencePieceProcessor(model_proto=model).encode("<new>") == [512]


def test_running_a_gguf_does_not_import_protobuf(tmp_path):
    gemmule.convert(DATA / "sbs" / "tiny-gemma1" / "hf", tmp_path / "m.gguf")
    code = "import sys, gemmule; gemmule.load(sys.argv[1]).tokenize('a'); print('google.protobuf' in sys.modules)"
    assert run_python(code, tmp_path / "m.gguf") == "False\n"
