"""The conversion of a SentencePiece BPE model into a tokenizer.json.

Here a piece is what SentencePiece means by the word: a token of the model.

The model lists no merges. SentencePiece joins the two neighbours that make the piece with the
highest score, so each way to cut a piece into two others is a merge, ranked by that score.

The ids are SentencePiece's, except beside a control piece in the text, or a piece that the
configuration names. Those become added tokens, as in transformers, and the text on each side of one
is normalised by itself.
"""

import re
from typing import Any

from shardfeed.daemon.jobs.tokenizer.pipeline import flat_steps
from shardfeed.daemon.jobs.tokenizer.source import NotBpeError
from shardfeed.daemon.problems import InputError

_SPACE_MARK = "▁"
_OPEN, _CLOSE = "\ufdd0\ufdef\ufdd1\ufdee", "\ufdd2\ufded\ufdd3\ufdec"
"""The marks that enclose a user-defined piece. Unicode keeps their characters for a program's own use."""
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


def is_tiktoken(data: bytes) -> bool:
    """Return whether a .model file is really tiktoken's text format, as Llama 3's is."""
    return _TIKTOKEN_LINE.match(data) is not None


def to_tokenizer_json(source: str, data: bytes, added_tokens: dict[int, str]) -> str:
    """Convert the model in `data`, and return the text of a tokenizer.json.

    `added_tokens` are those of tokenizer_config.json, which may give a spare piece a new name.
    """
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


def with_pieces_found_last(description: dict[str, Any], named: set[str]) -> dict[str, Any]:
    """Make a converted model look for its user-defined pieces as SentencePiece does, except those `named`.

    SentencePiece looks in the normalised text, so no space is added or dropped beside a piece. tokenizers
    can do so, but it normalises the token as well, which would put a space in front of it. So each piece
    is enclosed in marks, which a last step takes off together with that space.
    """
    model, added = description["model"], description["added_tokens"]
    pieces = {token["content"] for token in added if not token["special"]} - named
    if not pieces:
        return description
    enclosed = {piece: f"{_OPEN}{piece}{_CLOSE}" for piece in pieces}
    vocabulary = {enclosed.get(token, token): id_ for token, id_ in model["vocab"].items()}
    merges = [pair for pair in model["merges"] if pieces.isdisjoint([*pair, "".join(pair)])]
    tokens = [
        token | {"content": enclosed[token["content"]], "normalized": True}
        if token["content"] in pieces
        else token
        for token in added
    ]
    changed = {"model": model | {"vocab": vocabulary, "merges": merges}, "added_tokens": tokens}
    marks = {"Regex": f"[ {_SPACE_MARK}]?{_OPEN}|{_CLOSE}[ {_SPACE_MARK}]?"}
    take_off = {"type": "Replace", "pattern": marks, "content": ""}
    normalizers = [*flat_steps(description["normalizer"]), take_off]
    decoders = [take_off, *flat_steps(description["decoder"])]
    changed["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    changed["decoder"] = {"type": "Sequence", "decoders": decoders}
    return description | changed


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
        raise NotBpeError.of(source, f"a SentencePiece {kind.title()} model")
    return model


def _is_merged(piece: Any) -> bool:
    """Return whether the piece takes part in merges.

    Gemma's runs of spaces are user-defined, but raw text never spells them so: merges must make them.
    """
    if piece.type == piece.USER_DEFINED:
        return _SPACE_MARK in piece.piece
    return bool(piece.type == piece.NORMAL)


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Return the merges by falling score. Pieces of one score stay in the order of their ids."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _normalizer(model: Any) -> Any:
    """Return SentencePiece's normalisation, in its order, as steps that an encoder file can hold."""
    from tokenizers import Regex, normalizers

    spec, steps = model.normalizer_spec, []
    adds_suffix = spec.add_dummy_prefix and model.trainer_spec.treat_whitespace_as_suffix
    space = _SPACE_MARK if spec.escape_whitespaces else " "
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        # An encoder file's patterns cannot ask for the text's start. But once every run of spaces is
        # one space, two more in front make the only longer run, which is then dropped.
        steps += [
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Prepend("  "),
            normalizers.Replace(Regex(" {2,}"), ""),
        ]
    if spec.add_dummy_prefix and not adds_suffix:
        steps.append(normalizers.Prepend(" "))
    if spec.escape_whitespaces:
        steps.append(normalizers.Replace(" ", _SPACE_MARK))
    if spec.remove_extra_whitespaces:  # marks that the text itself ends in are dropped too
        steps.append(normalizers.Replace(Regex(rf"{space}+\z"), ""))
    if adds_suffix:
        steps.append(normalizers.Replace(Regex(r"\z"), space))
    return normalizers.Sequence(steps)


def _decoder(model: Any) -> Any:
    from tokenizers import decoders

    steps = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer_spec.add_dummy_prefix and not model.trainer_spec.treat_whitespace_as_suffix:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)
