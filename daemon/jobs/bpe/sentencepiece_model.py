"""From a SentencePiece BPE model to a tokenizer.json.

The model lists no merges. SentencePiece joins the two neighbours that make the piece with the
highest score, so each way to cut a piece into two others is a merge, ranked by that score.

The ids are SentencePiece's, except beside a control or user-defined piece in the text. Those become
added tokens, as in transformers, and the text on each side of one is normalised by itself.
"""

import re
from typing import Any

from shardfeed.daemon.problems import InputError

_SPACE_MARK = "▁"
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


def is_tiktoken(data: bytes) -> bool:
    """Llama 3's tokenizer.model is such a text file."""
    return _TIKTOKEN_LINE.match(data) is not None


def to_tokenizer_json(source: str, data: bytes, added_tokens: dict[int, str]) -> str:
    """`added_tokens` are those of tokenizer_config.json, which may give a spare piece a new name."""
    from tokenizers import AddedToken, Tokenizer, models

    model = _parse(source, data)
    kinds = model.SentencePiece
    names = [added_tokens.get(id_, piece.piece) for id_, piece in enumerate(model.pieces)]
    vocabulary = {name: id_ for id_, name in enumerate(names)}
    if len(vocabulary) < len(names):
        cause = "tokenizer_config.json gives a piece of its SentencePiece model another id"
        raise InputError(source, cause, "Save it again with `save_pretrained`, as a tokenizer.json")
    pieces = list(zip(names, model.pieces, strict=True))
    scores = {
        name: piece.score for name, piece in pieces if name == piece.piece and _is_merged(piece)
    }
    tokenizer = Tokenizer(
        models.BPE(
            vocabulary,
            _merges(scores),
            unk_token=next(name for name, piece in pieces if piece.type == kinds.UNKNOWN),
            fuse_unk=True,
            byte_fallback=model.trainer_spec.byte_fallback,
        )
    )
    tokenizer.add_tokens(
        [
            AddedToken(name, normalized=False, special=piece.type != kinds.USER_DEFINED)
            for name, piece in pieces
            if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    tokenizer.normalizer, tokenizer.decoder = _normalizer(model), _decoder(model)
    return str(tokenizer.to_str())


def _parse(source: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(data)
        # The settings come after the pieces, so a file that is cut between two fields lacks them.
        is_whole = model.HasField("normalizer_spec")
        is_text = all(isinstance(piece.piece, str) for piece in model.pieces)
        SentencePieceProcessor().LoadFromSerializedProto(data)
    except (DecodeError, RuntimeError, ValueError, OSError, IndexError):
        is_whole = is_text = False
    if not (is_whole and is_text):
        cause = "its SentencePiece model is cut short or damaged"
        raise InputError(source, cause, "Copy it again; in a git clone, run `git lfs pull`")
    kind = model.trainer_spec.ModelType.Name(model.trainer_spec.model_type)
    if kind != "BPE":
        cause = f"it is a SentencePiece {kind.title()} model, not BPE"
        raise InputError(source, cause, "Set bpe.source to a BPE tokenizer")
    return model


def _is_merged(piece: Any) -> bool:
    """Gemma's runs of spaces are user-defined, but raw text never spells them so: they must merge."""
    if piece.type == piece.USER_DEFINED:
        return _SPACE_MARK in piece.piece
    return bool(piece.type == piece.NORMAL)


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Pieces of one score stay in the order of their ids."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _normalizer(model: Any) -> Any:
    from tokenizers import Regex, normalizers

    spec, steps = model.normalizer_spec, []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix and model.trainer_spec.treat_whitespace_as_suffix:
        steps.append(normalizers.Replace(Regex(r"\z"), " "))
    elif spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    if spec.escape_whitespaces:
        steps.append(normalizers.Replace(" ", _SPACE_MARK))
    return normalizers.Sequence(steps)


def _decoder(model: Any) -> Any:
    from tokenizers import decoders

    steps = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix and not model.trainer_spec.treat_whitespace_as_suffix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
