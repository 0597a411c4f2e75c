"""Translates a JSON schema's `pattern`, which is ECMAScript, into regexes of Rust's syntax.

Rust's regexes have no look-arounds. Look-aheads at the start become further regexes that must all match.
"""

import re

_ESCAPE = r"\\(?:[pPux]\{[^{}]{1,64}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|.)"
_POSIX_CLASS = r"\[:[a-z]{1,8}:\]"
# A class that is never closed takes the rest of the pattern, which keeps the scan linear.
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|{_POSIX_CLASS}|[^\]])*+\]?|\(\?(?:[:=!]|<[=!])|\{{\d+(?:,\d*)?\}}|.", re.DOTALL
)
_CLASS_MEMBER = re.compile(rf"{_ESCAPE}|{_POSIX_CLASS}|.", re.DOTALL)
_SET_ESCAPE = re.compile(r"\\[dDwWsSpP]")
_OUTSIDE_CLASSES = {".": r"[^\n\r\u2028\u2029]", "[^]": r"[\s\S]", "{": r"\{", r"\A": "^", r"\Z": "$"}
_ANY = _OUTSIDE_CLASSES["."]
_LONGEST_NEGATION = 64

# Zod's pattern for ISO 8601 durations has look-aheads in its middle, so it is spelled out without them.
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_SECONDS = r"\d+([.,]\d+)?S"
_TIME = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
_DURATION = rf"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_TIME})?|{_TIME})$"
# Pydantic's pattern for a decimal counts the digits in a look-ahead. Its first alternative matches any start
# of a string, so the pattern means the same without the count.
_PYDANTIC_DIGITS = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,") + r"\d*\}\|(\(\?=\[\\d\.\]\{1,\d+\}0\*\$\))[^()]*\)"
)


def regexes_of(pattern: str) -> list[str]:
    """Returns regexes such that a string in which all are found has `pattern` in it too.

    A look-around that cannot be translated stays, so the caller must check that the result compiles.
    """
    if pattern == _ZOD_DURATION:
        return [_DURATION]
    if digits := _PYDANTIC_DIGITS.fullmatch(pattern):
        pattern = pattern.replace(digits[1], "")
    tokens = [_translated(token) for token in _TOKEN.findall(pattern)]
    if len(_alternatives(tokens)) > 1:
        return ["".join(tokens)]
    regexes = []
    position = int(tokens[:1] == ["^"])
    while tokens[position : position + 1] in (["(?="], ["(?!"]) and (end := _group_end(tokens, position)):
        inner = tokens[position + 1 : end]
        if tokens[position] == "(?=":
            regexes.append(f"^(?:{''.join(inner)})")
        else:
            regexes += [_negated(each) or f"(?!{''.join(each)})" for each in _alternatives(inner)]
        position = end + 1
    return ["^" + "".join(tokens[position:]), *regexes] if regexes else ["".join(tokens)]


def with_lengths(regex: str, shortest: int, longest: int | None) -> str | None:
    """Folds bounds on the length into a regex that repeats one class. Returns None for any other regex."""
    match _TOKEN.findall(regex):
        case ["^", atom, "*" | "+" as repeat, "$"] if _is_atom(atom):
            return f"^{atom}{{{max(shortest, int(repeat == '+'))},{'' if longest is None else longest}}}$"
    return None


def other_than(text: str) -> str | None:
    """Returns a regex for every string but `text`, or None if that is too long."""
    return _negated([*map(_literal, text), "$"])


def _translated(token: str) -> str:
    if token in _OUTSIDE_CLASSES:
        return _OUTSIDE_CLASSES[token]
    if token.startswith("[") and token.endswith("]"):
        start = 2 if token.startswith("[^") else 1
        return f"{token[:start]}{_class_body(_CLASS_MEMBER.findall(token[start:-1]))}]"
    return _escape(token) if token.startswith("\\") else token


def _class_body(members: list[str]) -> str:
    """Escapes what Rust reads as nested classes and set operations."""
    body, position = [], 0
    while position < len(members):
        first, *rest = members[position : position + 3]
        is_range = len(rest) == 2 and rest[0] == "-" and not any(map(_SET_ESCAPE.match, (first, rest[1])))
        body.append(f"{_member(first)}-{_member(rest[1])}" if is_range else _member(first))
        position += 3 if is_range else 1
    return "".join(body)


def _member(member: str) -> str:
    if member == r"\b":
        return _literal("\b")
    return _literal(member) if len(member) == 1 else _escape(member)


def _escape(token: str) -> str:
    if token == r"\0":
        return _literal("\0")
    if len(token) == 3 and token[1] == "c":
        return _literal(chr(ord(token[2]) % 32))
    # ECMAScript lets any symbol be escaped, whereas `\<` is a word boundary in Rust.
    return _literal(token[1]) if len(token) == 2 and not (token.isascii() and token[1].isalnum()) else token


def _literal(character: str) -> str:
    if not character.isascii() or character.isalnum():
        return character
    return f"\\x{ord(character):02x}"


def _group_end(tokens: list[str], start: int) -> int | None:
    depth = 0
    for position in range(start, len(tokens)):
        depth += tokens[position].startswith("(") - (tokens[position] == ")")
        if depth == 0:
            return position
    return None


def _alternatives(tokens: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        if token == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _is_atom(token: str) -> bool:
    """Whether the token matches exactly one character."""
    return token[0] not in "^$*+?(){|" and not re.match(r"\\[bBkz1-9]", token)


def _none_of(atom: str) -> str:
    return f"[^{_literal(atom) if len(atom) == 1 else atom}]"


def _negated(tokens: list[str]) -> str | None:
    """Returns a regex for strings that do not start with a match, or None if the tokens are too complex."""
    tokens = tokens[tokens[:1] == ["^"] :]
    match tokens:
        case [atom, "*", "$"] if _is_atom(atom):
            return _none_of(atom)
        case [first, "*", atom] if first == _ANY and _is_atom(atom):
            return f"^{_none_of(atom)}*$"
        case [first, "*", atom, again] if first == _ANY and _is_atom(atom) and again in (atom, "{2}", "{2,}"):
            return f"^{_none_of(atom)}*(?:{atom}{_none_of(atom)}+)*{atom}?$"
        case [first, "*", atom, "$"] if first == _ANY and _is_atom(atom):
            return f"^$|{_none_of(atom)}$"
    is_whole = tokens[-1:] == ["$"]
    atoms = tokens[: len(tokens) - is_whole]
    if not tokens or len(atoms) > _LONGEST_NEGATION or not all(map(_is_atom, atoms)):
        return None
    # The string ends early, or differs at some character, or goes on where the tokens end it.
    options = [f"{''.join(atoms[:count])}(?:$|{_none_of(atom)})" for count, atom in enumerate(atoms)]
    if is_whole:
        options.append("".join(atoms) + r"[\s\S]")
    return f"^(?:{'|'.join(options)})"
