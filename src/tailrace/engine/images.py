"""Encodes requests' images on a thread of its own, so that the sequences that are running go on."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tailrace import host
from tailrace.backends.interface import Image
from tailrace.bounded_cache import BoundedCache
from tailrace.engine.messages import SequenceRequest

logger = logging.getLogger(__name__)

CACHED_PLACEHOLDERS = 2**14
"""A chat sends its images again with each turn, so the latest are kept."""


class ImageEncoder:
    """Every request that it is given reaches `deliver`. An image that fails stays unencoded."""

    def __init__(
        self,
        encode: Callable[[dict[str, Any]], Any],
        deliver: Callable[[list[SequenceRequest], list[int]], None],
        lock: threading.Condition,
    ) -> None:
        """`deliver` also gets the ids of those that were aborted meanwhile.

        `lock` is the one that it takes. With a second, a finalizer that aborts could take them in reverse.
        """
        self._encode, self._deliver = encode, deliver
        self._thread = ThreadPoolExecutor(1, "tailrace-images")
        self._cache = BoundedCache[bytes, Any](CACHED_PLACEHOLDERS, budget_share=None)
        # The latest image that is too large for the cache. It is the dearest to encode again.
        self._large: dict[bytes, Any] = {}
        self._is_wanted: dict[int, bool] = {}
        self._lock = lock

    def submit(self, requests: Sequence[SequenceRequest]) -> None:
        with self._lock:
            self._is_wanted.update((request.id, True) for request in requests)
        with suppress(RuntimeError):  # The engine has ended, and drops these as it does any others.
            self._thread.submit(self._run, requests)

    def abort(self, ids: Iterable[int]) -> None:
        with self._lock:
            self._is_wanted.update((each, False) for each in ids if each in self._is_wanted)

    def close(self) -> None:
        self.abort(list(self._is_wanted))
        self._thread.shutdown(cancel_futures=True)
        self._cache.clear()
        self._large = {}

    def _run(self, requests: Sequence[SequenceRequest]) -> None:
        encoded = [
            replace(each, images=tuple(self._encoded(image, each.id) for image in each.images))
            for each in requests
        ]
        with self._lock:
            self._deliver(encoded, [each.id for each in requests if not self._is_wanted.pop(each.id)])

    def _encoded(self, image: Image, request_id: int) -> Image:
        if not self._is_wanted[request_id]:
            return image
        if (encoded := self._large.get(image.key, self._cache.get(image.key))) is None:
            try:
                encoded = self._encode(image.inputs)
            except Exception as error:
                logger.error("An image could not be encoded: %.300a", error)
                # Under its own key, its spoilt blocks would fail each retry from the prefix cache.
                return replace(image, key=os.urandom(len(image.key)))
            host.return_free_memory()  # What is kept lies among hundreds of megabytes of working tensors.
            if not self._cache.put(image.key, encoded, len(image.rows)):
                self._large = {image.key: encoded}
        return Image(
            image.key,
            image.rows,
            {name: each for name, each in image.inputs.items() if "pixel" not in name},
            encoded,
        )
