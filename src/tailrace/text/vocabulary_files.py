"""Reads a vocabulary that comes without tokenizer.json: SentencePiece's, tiktoken's or Mistral's Tekken.

Each becomes the stages of a tokenizer.json, so that one library encodes them all.
"""

import base64
import binascii
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from tailrace.checkpoint import Settings, read_json, read_text
from tailrace.checkpoint.files import refuse_lfs_pointer, unreadable
from tailrace.checkpoint.gguf.vocabulary import TokenType
from tailrace.conversion import convert, decode_text
from tailrace.errors import CheckpointError
from tailrace.text.stages import (
    BYTE_ALPHABET,
    KIMI_WORDS,
    LLAMA3_WORDS,
    Stage,
    byte_level_bpe,
    merges_from_ranks,
    merges_from_scores,
    sentencepiece_stages,
)

_MOST_SPECIAL_TOKENS = 2**16
# Tekken's first files do not list their special tokens.
_FIRST_TEKKEN_TOKENS = (
    *(
        "<unk>",
        "<s>",
        "</s>",
        "[INST]",
        "[/INST]",
        "[AVAILABLE_TOOLS]",
        "[/AVAILABLE_TOOLS]",
        "[TOOL_RESULTS]",
    ),
    *(
        "[/TOOL_RESULTS]",
        "[TOOL_CALLS]",
        "[IMG]",
        "<pad>",
        "[IMG_BREAK]",
        "[IMG_END]",
        "[PREFIX]",
        "[MIDDLE]",
    ),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)

# The fields that we read of a SentencePiece model: each one's number, type and default.
_MESSAGES: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer_spec": (2, "Trainer", None),
        "normalizer_spec": (3, "Normalizer", None),
    },
    "Piece": {"piece": (1, "string", ""), "score": (2, "float", "0"), "type": (3, "int32", "1")},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", "false"),
        "byte_fallback": (35, "bool", "false"),
        "unk_id": (40, "int32", "0"),
        "bos_id": (41, "int32", "1"),
        "eos_id": (42, "int32", "2"),
        "unk_piece": (45, "string", "<unk>"),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", ""),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
    },
}
_UNIGRAM, _BPE = 1, 2


class Converted(NamedTuple):
    document: Stage
    """As in tokenizer.json. The `added_tokens` are those that the vocabulary file itself declares."""
    roles: dict[str, str]
    """Its special tokens that have a role, such as `eos_token`."""
    adds_bos: bool = False
    """The default for `add_bos_token`."""


def read_sentencepiece(path: Path, settings: Settings, config: Settings) -> Converted:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_lfs_pointer(path, data)
    # Llama 3 keeps a tiktoken file under this name. A SentencePiece model begins with its first piece's tag.
    if not data.startswith(b"\n"):
        return _tiktoken(path, decode_text(data, path, CheckpointError), settings, config)
    from google.protobuf.message import DecodeError

    try:
        model = _model_proto().FromString(data)
    except DecodeError as error:
        raise CheckpointError(f"{path} is not a valid SentencePiece model: {error}.") from None
    if not model.HasField("normalizer_spec"):  # It comes last, so a file that is cut short lacks it.
        raise CheckpointError(f"{path} is not a whole SentencePiece model.")
    return _from_sentencepiece(path, model, settings)


@cache
def _model_proto() -> Any:
    """sentencepiece's own generated class needs a newer protobuf than gRPC's clients allow."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field, file = descriptor_pb2.FieldDescriptorProto, descriptor_pb2.FileDescriptorProto(name="model.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, kind, default) in fields.items():
            label = field.LABEL_REPEATED if key == "pieces" else field.LABEL_OPTIONAL
            of_type = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=key, number=number, label=label, default_value=default, **of_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def _from_sentencepiece(path: Path, model: Any, settings: Settings) -> Converted:
    trainer, normalizer, types = model.trainer_spec, model.normalizer_spec, TokenType
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise CheckpointError(f"{path} is a kind of SentencePiece model that is not implemented.")
    pieces, scores = [each.piece for each in model.pieces], [each.score for each in model.pieces]
    if not all(isinstance(each, str) for each in pieces):
        raise CheckpointError(f"{path} has a piece that is not valid UTF-8.")
    if trainer.model_type == _UNIGRAM:
        vocabulary = {
            "type": "Unigram",
            "vocab": list(zip(pieces, scores, strict=True)),
            "unk_id": trainer.unk_id,
        }
    else:
        ids = {piece: at for at, piece in enumerate(pieces)}
        normal = {piece: at for piece, at in ids.items() if model.pieces[at].type == types.NORMAL}
        merges = merges_from_scores(normal, scores)
        vocabulary = {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "unk_token": trainer.unk_piece,
            "fuse_unk": True,
        }
    stages = sentencepiece_stages(
        adds_space=normalizer.add_dummy_prefix,
        charsmap=normalizer.precompiled_charsmap,
        squeezes_spaces=normalizer.remove_extra_whitespaces,
    )
    if normalizer.add_dummy_prefix and settings.value("legacy", bool | None, None) is False:
        # Only the start of the whole text gets the space, and not the text after each special token.
        stages["normalizer"]["normalizers"].remove({"type": "Prepend", "prepend": "▁"})
        stages["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        }
    whole = (types.UNKNOWN, types.CONTROL, types.USER_DEFINED)
    added = [
        _added(at, each.piece, each.type != types.USER_DEFINED)
        for at, each in enumerate(model.pieces)
        if each.type in whole
    ]
    places = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    roles = {role: pieces[at] for role, at in places.items() if 0 <= at < len(pieces)}
    model_stage = vocabulary | {"byte_fallback": trainer.byte_fallback}
    return Converted({"model": model_stage, "added_tokens": added, **stages}, roles)


def read_tiktoken(path: Path, settings: Settings, config: Settings) -> Converted:
    return _tiktoken(path, read_text(path), settings, config)


def _tiktoken(path: Path, text: str, settings: Settings, config: Settings) -> Converted:
    ids = {}
    for number, line in enumerate(text.splitlines(), start=1):
        try:
            if fields := line.split():
                token, rank = fields
                ids[_as_text(base64.b64decode(token, validate=True))] = int(rank)
        except (ValueError, binascii.Error):
            raise CheckpointError(
                f"{path}, line {number}: expected a token in Base64, and its rank."
            ) from None
    _check_ranks(path, ids, first=0)
    # The special tokens follow the ranks. Those that tokenizer_config.json skips still take their ids.
    declared = settings.value("added_tokens_decoder", dict[str, Any], {})
    numbers = {int(each) for each in declared if each.isdecimal()}
    last = min(max(numbers, default=0), len(ids) + _MOST_SPECIAL_TOKENS)
    reserved = [_added(at, f"<|reserved_token_{at}|>") for at in range(len(ids), last) if at not in numbers]
    # The file does not say how words are split. transformers assumes Llama 3's way, and Kimi has its own.
    is_kimi = (
        "kimi" in str(config.get("model_type")) or settings.get("tokenizer_class") == "TikTokenTokenizer"
    )
    stages = byte_level_bpe(ids, merges_from_ranks(ids), [KIMI_WORDS if is_kimi else LLAMA3_WORDS], True)
    return Converted(stages | {"added_tokens": reserved}, {})


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=3, le=_MOST_SPECIAL_TOKENS)]


class _TekkenToken(msgspec.Struct):
    rank: int
    token_bytes: bytes


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def read_tekken(path: Path, settings: Settings, config: Settings) -> Converted:
    try:
        file = convert(read_json(path), _Tekken)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} is not a valid Tekken tokenizer: {error}.") from None
    # The special tokens come first, and the file may have more ranks than the model uses.
    first, size = file.config.default_num_special_tokens, file.config.default_vocab_size
    ids = {_as_text(each.token_bytes): first + each.rank for each in file.vocab if first + each.rank < size}
    _check_ranks(path, ids, first)
    names = {each.rank: each.token_str for each in file.special_tokens or ()} or dict(
        enumerate(_FIRST_TEKKEN_TOKENS)
    )
    special = {names.get(at, f"<SPECIAL_{at}>"): at for at in range(first)}
    stages = byte_level_bpe(ids | special, merges_from_ranks(ids), [file.config.pattern], True)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    added = [_added(at, name) for name, at in special.items()]
    return Converted(stages | {"added_tokens": added}, {k: v for k, v in roles.items() if v in special}, True)


READERS: Mapping[str, Callable[[Path, Settings, Settings], Converted]] = {
    "tekken.json": read_tekken,
    "tokenizer.model": read_sentencepiece,
    "tiktoken.model": read_tiktoken,
}
"""By the file's name, in the order in which they are looked for."""


def _as_text(token: bytes) -> str:
    return token.decode("latin-1").translate(BYTE_ALPHABET)


def _check_ranks(path: Path, ids: Mapping[str, int], first: int) -> None:
    ranks: Sequence[int] = sorted(ids.values())
    if not ids.keys() >= set(BYTE_ALPHABET) or ranks != list(range(first, first + len(ids))):
        raise CheckpointError(
            f"{path} is not a whole vocabulary: it must rank every byte, with no gaps or repeats."
        )


def _added(token_id: int, content: str, special: bool = True) -> Stage:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": special, **flags}
