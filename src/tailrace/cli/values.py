"""Turns text into an option's value by the option's type, never by the look of the text.

So `modeling_v2: off` is not a boolean, `revision: 0123456` is not octal, and `1e-3` is a number.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from tailrace.config import Options

Values = dict[str, Any]

_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def from_text(group: type[Options], path: Sequence[str], text: str) -> Any:
    """Text that does not convert comes back as it is, for `Options.parse` to refuse by name."""
    kinds = kinds_of(group, path)
    if bool in kinds:
        return _SWITCH_WORDS.get(text.lower(), text)
    if int in kinds or float in kinds:
        with suppress(ValueError):
            return int(text)
        with suppress(ValueError):
            number = float(text)
            return int(number) if number.is_integer() else number
    return next((each for each in choices_of(group, path) if str(each).lower() == text.lower()), text)


def kinds_of(group: type[Options], path: Sequence[str]) -> set[Any]:
    """The types that an option may have. Empty if there is no such option."""
    hint = _hint(group, path)
    if choices := choices_of(group, path):
        return set(map(type, choices)) | ({type(None)} & set(get_args(hint)))
    return set() if hint is None else set(get_args(hint) or [hint])


def choices_of(group: type[Options], path: Sequence[str]) -> tuple[Any, ...]:
    hint = _hint(group, path)
    return next((get_args(each) for each in (hint, *get_args(hint)) if get_origin(each) is Literal), ())


def is_group(group: type[Options], path: Sequence[str]) -> bool:
    return bool(_groups_of(_hint(group, path)))


def nest(path: Sequence[str], value: Any) -> Values:
    return {path[0]: nest(path[1:], value) if path[1:] else value}


def _hint(group: type[Options], path: Sequence[str]) -> Any:
    hint: Any = group
    for name in path:
        hint = next((_hints(inner)[name] for inner in _groups_of(hint) if name in _hints(inner)), None)
    return hint


def _groups_of(hint: Any) -> list[type[Options]]:
    """A group may be optional, or one of several kinds."""
    return [each for each in (hint, *get_args(hint)) if isinstance(each, type) and issubclass(each, Options)]


@cache
def _hints(group: type[Options]) -> dict[str, Any]:
    return get_type_hints(group)
