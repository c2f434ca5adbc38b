"""The SentencePiece model that a checkpoint has, or that its base has."""

from gemmule.checkpoints import hf_text
from gemmule.checkpoints.files import read_bytes
from gemmule.checkpoints.writers.output import Job
from gemmule.core.errors import ModelFileError
from gemmule.tokenizer.sentencepiece import SentencePieceTokenizer
from gemmule.tokenizer.sentencepiece_proto import Piece, PieceType, append_pieces, read_pieces

MAX_PADDING_ROWS = 128


def find_sentencepiece(job: Job) -> bytes | None:
    """As it is on disk."""
    tokenizer = job.text.tokenizer
    if isinstance(tokenizer, SentencePieceTokenizer):
        return tokenizer.model_bytes
    if (path := job.checkpoint.find_sentencepiece()) is None:
        return None
    with hf_text.building_tokenizer(path):
        pieces = read_pieces(model := read_bytes(path))
    ordinary = [(token, piece) for token, piece in enumerate(pieces) if piece.type == PieceType.NORMAL]
    if tokenizer.size and any(tokenizer.token_id(piece.text) != token for token, piece in ordinary[::50]):
        raise ModelFileError(f"{path} is not the vocabulary of {job.checkpoint.path}. Name its own with --tokenizer.")
    return model


def complete_sentencepiece(job: Job, target: str) -> bytes:
    """With the tokens that a fine-tune added. An image's slot alone is left out: prompts do without it."""
    if (model := find_sentencepiece(job)) is None:
        raise ModelFileError(
            f"{target} needs a SentencePiece model, and neither {job.checkpoint.path} nor its base has one. "
            "Name the base's tokenizer.model with --tokenizer (tokenizer= in Python)."
        )
    tokenizer, rows = job.text.tokenizer, job.checkpoint.spec.vocabulary_size
    texts = [
        tokenizer.token_bytes(token).decode() for token in range(len(read_pieces(model)), min(rows, tokenizer.size))
    ]
    if set(texts) <= {"<image>", "<image_soft_token>"}:
        return model
    added = [
        Piece(
            text.replace(" ", "▁") or f"<unused {index}>",
            0.0,
            PieceType.CONTROL if text in tokenizer.control_tokens else PieceType.USER_DEFINED,
        )
        for index, text in enumerate(texts)
    ]
    return append_pieces(model, added)
