"""Patterns: the fixed text of a model's output format, with placeholders for what varies.

A pattern such as `<function={NAME}>` is derived from a chat template. The streaming parser matches it, the
grammar forces it, and past calls are written with it.
"""

import re
from functools import lru_cache

from tailrace.text.parts import Cursor, Read

# The placeholders are private-use characters, which no chat format contains.
NAME, ID, KEY, TYPE = PLACEHOLDERS = "\ue000", "\ue001", "\ue002", "\ue003"
NAME_CHARACTER = r"[A-Za-z0-9_.:-]"

_ANY = "".join(PLACEHOLDERS)
TAG = re.compile(rf"<[^<>\s{_ANY}]+>|\[/?[A-Z][A-Z_ ]+\]")
_WORD = rf"[A-Za-z0-9_.:\-{NAME}{ID}]+"
UNIT = re.compile(rf"{TAG.pattern}|{_WORD}|\s|.", re.DOTALL)
"""The units in which patterns are compared and matched: a tag, a word, or any other character."""

_NAME_RUN = re.compile(NAME_CHARACTER + "*")
_TYPE_RUN = re.compile("[A-Za-z]*")


@lru_cache(maxsize=1024)
def units_of(pattern: str) -> tuple[str, ...]:
    return tuple(UNIT.findall(pattern))


def through_first_tag(pattern: str) -> str:
    """Returns the start of a pattern, by which a parser finds it in free text."""
    pattern = pattern.strip()
    return pattern[: tag.end()] if (tag := TAG.search(pattern)) else pattern


def readable(pattern: str) -> str:
    """Shows a pattern on one line, for logs and docs."""
    for placeholder, word in zip(PLACEHOLDERS, ("NAME", "ID", "KEY", "TYPE"), strict=True):
        pattern = pattern.replace(placeholder, word)
    return re.sub(r"\s*\n\s*", "", pattern).strip()


def match(cursor: Cursor, pattern: str, found: dict[str, str] | None = None) -> Read[bool]:
    """Matches a pattern, with any whitespace between its units, and puts placeholders' values in `found`.

    Of the whitespace at the pattern's end, no more than its own is taken, since a value may begin with more.
    """
    found = {} if found is None else found
    body = pattern.rstrip()
    units = units_of(body)
    for unit, following in zip(units, (*units[1:], ""), strict=False):
        if not unit.isspace() and not (yield from _unit(cursor, unit, following, found)):
            return False
    for character in pattern[len(body) :]:
        yield from cursor.literal(character)
    return True


def match_loosely(cursor: Cursor, pattern: str) -> Read[None]:
    """Takes whichever units of the pattern are there, in order."""
    is_anchored = True
    for unit in units_of(pattern):
        # An id is any word, so it counts only right after the text that announces it.
        if not unit.isspace() and (is_anchored or ID not in unit):
            is_anchored = yield from cursor.attempt(_unit(cursor, unit, "", {}))


def drop(cursor: Cursor, pattern: str) -> Read[None]:
    """Discards whichever units of a closing pattern are there, even if the output ends inside one."""
    for unit in units_of(pattern):
        if NAME in unit or ID in unit:
            yield from cursor.run(_NAME_RUN)
            cursor.release()
        elif not unit.isspace():
            yield from cursor.closer(unit)


def _unit(cursor: Cursor, unit: str, following: str, found: dict[str, str]) -> Read[bool]:
    yield from cursor.spaces()
    if unit == KEY:
        text = yield from cursor.run(_key_run(following[:1]))
        found[KEY] = text.strip()
        return bool(text)
    if unit == TYPE:
        found[TYPE] = yield from cursor.run(_TYPE_RUN)
        return True
    if NAME not in unit and ID not in unit:
        return bool((yield from cursor.literal(unit)))
    # A name may contain the characters around it, as in `functions.NAME:ID`, so the word is read whole.
    word = _word_pattern(unit).fullmatch((yield from cursor.run(_NAME_RUN)))
    if word and NAME in unit:
        found[NAME] = word["name"]
    return word is not None


@lru_cache(maxsize=64)
def _key_run(end: str) -> re.Pattern[str]:
    return re.compile(rf"[^<>(){{}}\n{re.escape(end)}]*")


@lru_cache(maxsize=64)
def _word_pattern(unit: str) -> re.Pattern[str]:
    groups = {NAME: "(?P<name>.+)", ID: ".+"}
    return re.compile("".join(groups.get(character) or re.escape(character) for character in unit))
