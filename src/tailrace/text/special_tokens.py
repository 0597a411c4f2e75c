"""Registers the added and special tokens that the files around tokenizer.json declare."""

import logging
from pathlib import Path
from typing import Annotated

import msgspec
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from tailrace.checkpoint import Settings
from tailrace.conversion import convert
from tailrace.errors import CheckpointError
from tailrace.text.pipeline import Pipeline

logger = logging.getLogger(__name__)

# Tokens that the vocabulary lacks get their ids in this order.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def for_backend(self, force_special: bool) -> AddedToken:
        special = self.special or force_special
        normalized = not special if self.normalized is None else self.normalized
        return AddedToken(
            self.content,
            single_word=self.single_word,
            lstrip=self.lstrip,
            rstrip=self.rstrip,
            normalized=normalized,
            special=special,
        )


class _FileToken(_Token, kw_only=True):
    id: _TokenId


def register_special_tokens(folder: Path, settings: Settings, pipeline: Pipeline) -> dict[str, str]:
    """Adds the tokens as transformers does, and returns those that have a role, such as `eos_token`."""
    named = {role: _special(text) for role, text in pipeline.default_tokens.items()}
    extra = _read_special(settings, named)
    if "added_tokens_decoder" in settings:
        by_id = settings.value(
            "added_tokens_decoder", dict[Annotated[str, msgspec.Meta(pattern=r"^\d+$")], _Token]
        )
        numbered = {int(token_id): token for token_id, token in by_id.items()}
        if pipeline.origin.name != "tokenizer.json":  # Other vocabulary files declare tokens of their own.
            numbered = _file_tokens(pipeline) | numbered
    else:
        # The older layout, and the one that transformers 5 saves.
        extra += _read_special(Settings.read_if_present(folder / "special_tokens_map.json"), named)
        numbered = _read_numbered(folder, pipeline, {token.content for token in [*named.values(), *extra]})
    named = {role: named[role] for role in (*_ROLES, *named) if role in named}
    _add(pipeline, numbered, list(named.values()), extra)
    texts = {role: token.content for role, token in named.items()}
    if pipeline.adds_bos is not None:
        _add_bos_and_eos(pipeline, settings, texts)
    return texts


def _special(token: str | _Token) -> _Token:
    return _Token(token, special=True) if isinstance(token, str) else token


def _read_special(settings: Settings, named: dict[str, _Token]) -> list[_Token]:
    """Updates `named` with the file's roles, and returns its special tokens that have none."""
    for key, value in settings.items():
        is_token = isinstance(value, str) or (isinstance(value, dict) and "content" in value)
        if key in _ROLES or (key.endswith("_token") and is_token):
            if token := settings.value(key, str | _Token | None):
                named[key] = _special(token)
            else:
                named.pop(key, None)
    unnamed: list[str | _Token] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        tokens = settings.value(key, list[str | _Token] | dict[str, str | _Token] | None, None)
        if tokens and isinstance(tokens, dict):
            named.update({role: _special(token) for role, token in tokens.items()})
        elif tokens:
            unnamed = tokens
    return [_special(token) for token in unnamed]


def _read_numbered(folder: Path, pipeline: Pipeline, special: set[str]) -> dict[int, _Token]:
    listed = Settings.read_if_present(folder / "added_tokens.json")
    numbered = {listed.value(text, _TokenId): _Token(text, special=text in special) for text in listed}
    return numbered | _file_tokens(pipeline)


def _file_tokens(pipeline: Pipeline) -> dict[int, _Token]:
    try:
        file_tokens = convert(pipeline.file_tokens, list[_FileToken])
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{pipeline.origin} has invalid added_tokens: {error}.") from None
    return {token.id: token for token in file_tokens}


def _add(pipeline: Pipeline, numbered: dict[int, _Token], named: list[_Token], extra: list[_Token]) -> None:
    backend = pipeline.backend
    tokens = [numbered[token_id] for token_id in sorted(numbered)]
    known = {token.content for token in tokens}
    known.update(added.content for added in backend.get_added_tokens_decoder().values())
    for token in [*named, *extra]:
        if token.content not in known:
            known.add(token.content)
            tokens.append(token)
    with_role = {token.content for token in named}
    backend.add_tokens([token.for_backend(token.content in with_role) for token in tokens])
    if pipeline.class_name == "Qwen2Tokenizer":
        # This class registers its special tokens once more, which clears their other flags.
        backend.add_tokens([AddedToken(token.content, special=True) for token in [*named, *extra]])
    # Like transformers, we ignore a declared id: a token keeps the vocabulary's id, or gets the next one.
    for token_id, token in numbered.items():
        if (actual := backend.token_to_id(token.content)) != token_id:
            logger.warning(
                "The tokenizer files in %s disagree: %r is declared as id %d, but it encodes as %s, "
                "as it does in transformers.",
                *(pipeline.origin.parent, token.content, token_id, actual),
            )
            break


def _add_bos_and_eos(pipeline: Pipeline, settings: Settings, named: dict[str, str]) -> None:
    """Applies `add_bos_token` and `add_eos_token`. A tokenizer.json's post-processor overrides both."""
    first, last = (
        [named[role]] if settings.value(f"add_{role}", bool | None, default) and role in named else []
        for role, default in (("bos_token", pipeline.adds_bos), ("eos_token", False))
    )
    pipeline.backend.post_processor = TemplateProcessing(
        single=[*first, "$A", *last],
        special_tokens=[(text, pipeline.backend.token_to_id(text)) for text in {*first, *last}],
    )
