"""Loads a model's image processor at its first image, so that text never imports transformers."""

from pathlib import Path
from typing import TYPE_CHECKING

from tailrace.backends.interface import BackendInfo
from tailrace.backends.multimodal import TRANSFORMERS_LOCK
from tailrace.config import LlmArgs
from tailrace.errors import InvalidRequestError

if TYPE_CHECKING:
    from tailrace.service.images.reader import ImageReader


class LazyImageReader:
    def __init__(self, folder: Path, args: LlmArgs, info: BackendInfo) -> None:
        self._arguments = folder, args, info
        self._reader: ImageReader | None = None

    def get(self, param: str) -> "ImageReader":
        """The first call blocks for seconds. `param` is the request's field that has an image."""
        if self._reader is None:
            with TRANSFORMERS_LOCK:
                self._reader = self._reader or self._load(param)
        return self._reader

    def _load(self, param: str) -> "ImageReader":
        try:
            from tailrace.service.images.reader import ImageReader

            return ImageReader(*self._arguments)
        except Exception as error:  # The processors share no exception type.
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
            message = f"This model's images cannot be served, since its processor does not load. {cause}"
            raise InvalidRequestError(message, param) from None
