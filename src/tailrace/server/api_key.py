"""The one check of the API key, for HTTP's headers and gRPC's metadata."""

import hashlib
import hmac

WRONG_KEY = "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."


class ApiKey:
    def __init__(self, key: str) -> None:
        # A Secret made from a file ends in a newline, which no header can carry.
        self._digest = _digest(key.encode(errors="surrogateescape").strip())

    def admits(self, authorization: bytes | None, x_api_key: bytes | None) -> bool:
        scheme, _, token = (authorization or b"").partition(b" ")
        keys = token if scheme.lower() == b"bearer" else None, x_api_key
        return any(key and hmac.compare_digest(_digest(key.strip()), self._digest) for key in keys)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them tells nothing of the key's."""
    return hashlib.sha256(key).digest()
