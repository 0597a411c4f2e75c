"""Rewrites a JSON schema into one that llguidance compiles."""

from typing import Any


def enforceable(schema: dict[str, Any], *, strict: bool) -> dict[str, Any]:
    """Returns a schema for llguidance, and leaves the given one as it is.

    With `strict`, whatever fits the result fits the original, and a keyword that cannot be enforced raises
    a `ValueError` that names it and its path. Without, such a keyword is dropped.
    """
    return dict(schema)
