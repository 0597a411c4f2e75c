"""Pickles for another process of ours."""

import io
import pickle
from typing import Any


class _PlainPickler(pickle.Pickler):
    """A caller's own kind of string or number, such as an enum, is unknown at the other end."""

    def reducer_override(self, value: Any) -> Any:
        for kind, plain in (str, str.__str__), (int, int.__int__), (float, float.__float__):
            if isinstance(value, kind):
                return kind, (plain(value),)  # type: ignore[arg-type]
        return NotImplemented


def pickled(message: object) -> bytes:
    _PlainPickler(data := io.BytesIO()).dump(message)
    return data.getvalue()
