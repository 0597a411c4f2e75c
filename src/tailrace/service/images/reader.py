"""Reads, checks and processes a request's images. It blocks, so it must never run on an event loop."""

import hashlib
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

import PIL.Image

from tailrace.backends.interface import BackendInfo
from tailrace.bounded_cache import BoundedCache
from tailrace.checkpoint.processor import Processor
from tailrace.config import LlmArgs
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.host import format_bytes
from tailrace.memory import Reservation, budget
from tailrace.service.images import limits
from tailrace.service.images.decoding import decode, measure
from tailrace.service.images.placing import Processed
from tailrace.service.images.sources import ImageSource
from tailrace.service.images.urls import read_url
from tailrace.types import invalid

CACHE_BYTES = 512 * 2**20
"""A chat sends its images again with each turn, so the latest are kept, in up to an eighth of the budget."""

# What an image takes on its way through a processor: about a gigabyte for the largest.
_WORKING_BYTES_PER_PIXEL = 16
_decoders = threading.Semaphore(2)


class ImageReader:
    """Safe from any thread."""

    def __init__(self, folder: Path, args: LlmArgs, info: BackendInfo) -> None:
        self._processor = processor = Processor(folder, args.trust_remote_code)
        self.placeholder, self.bos_token = processor.placeholder, processor.bos_token
        self._hosts = args.image_hosts
        self._info = info
        ids, inputs = processor.example()
        self._bytes_per_token = sum(array.nbytes for array in inputs.values()) // len(ids)
        self._cache = BoundedCache[bytes, Processed](CACHE_BYTES, budget_share=1 / 8, reserves=False)
        self._lock = threading.Lock()

    def read(self, sources: Sequence[ImageSource], param: str) -> list[Processed]:
        if len(sources) > limits.MAX_IMAGES:
            raise InvalidRequestError(f"A request may have at most {limits.MAX_IMAGES} images.", param)
        images, tokens, size = [], 0, 0
        with budget.reserve() as for_files:
            for source, data in zip(sources, self._files(sources, param, for_files), strict=True):
                images.append(image := self._processed(source, data))
                # Again, since not every processor can tell in advance.
                tokens, size = tokens + len(image.rows), size + image.size
                self._check_totals(tokens, size, param)
        return images

    def _files(
        self, sources: Sequence[ImageSource], param: str, memory: Reservation
    ) -> list[bytes | PIL.Image.Image]:
        """Every limit is checked on all of them before any is decoded."""
        deadline = time.monotonic() + limits.DOWNLOAD_SECONDS
        files, size, pixels, tokens = [], 0, 0, 0
        for source in sources:
            files.append(data := self._file(source, deadline))
            width, height = measure(source, data)
            size += len(data) if isinstance(data, bytes) else 0
            pixels += width * height
            tokens += self._processor.expected_tokens(width, height)
            if size > limits.MAX_TOTAL_FILE_BYTES:
                message = f"The images have over {limits.MAX_TOTAL_FILE_BYTES} bytes in all."
                raise InvalidRequestError(message, param)
            if pixels > limits.MAX_TOTAL_PIXELS:
                message = f"The images have over {limits.MAX_TOTAL_PIXELS} pixels in all."
                raise InvalidRequestError(message, param)
            self._check_totals(tokens, tokens * self._bytes_per_token, param)
            memory.resize(size)
        return files

    def _file(self, source: ImageSource, deadline: float) -> bytes | PIL.Image.Image:
        data = read_url(source, self._hosts, deadline) if isinstance(source.data, str) else source.data
        if isinstance(data, PIL.Image.Image):
            return data
        if not isinstance(data, bytes | bytearray | memoryview):
            raise invalid(source.param, "a PIL image, a file's bytes or a URL", type(data))
        if len(file := bytes(data)) > limits.MAX_FILE_BYTES:
            raise source.error(f"is over the limit of {limits.MAX_FILE_BYTES} bytes")
        return file

    def _check_totals(self, tokens: int, size: int, param: str) -> None:
        if tokens >= (context := self._info.max_seq_len):
            raise ContextLengthError(
                f"This model's maximum context length is {context} tokens, but the request needs "
                f"at least {tokens} for its images.",
                param,
            )
        if size > limits.MAX_TENSOR_BYTES:
            limit = format_bytes(limits.MAX_TENSOR_BYTES)
            raise InvalidRequestError(f"As this model's tensors, the images take over {limit}.", param)

    def _processed(self, source: ImageSource, data: bytes | PIL.Image.Image) -> Processed:
        if isinstance(data, bytes):
            key = hashlib.sha256(data).digest()
        else:
            data = decode(source, data)
            key = hashlib.sha256(f"{data.size}".encode() + data.tobytes()).digest()
        if (image := self._cached(key)) is not None:
            return image
        width, height = measure(source, data)
        tensor_bytes = self._processor.expected_tokens(width, height) * self._bytes_per_token
        with _decoders, budget.reserve(_WORKING_BYTES_PER_PIXEL * width * height + tensor_bytes):
            pixels = decode(source, data) if isinstance(data, bytes) else data
            try:
                text, ids, inputs = self._processor.expand(pixels)
            except Exception as error:  # Hundreds of processors have no errors in common.
                raise source.error(f"was refused by the model's processor: {error!s:.200}") from None
        rows = [at for at, token in enumerate(ids) if token == self._info.image_token]
        if not rows:
            raise source.error("is too small for this model")
        self._keep(image := Processed(key, text, rows, inputs))
        return image

    def _cached(self, key: bytes) -> Processed | None:
        with self._lock:
            return self._cache.get(key)

    def _keep(self, image: Processed) -> None:
        # A file of a hundred bytes can become a hundred megabytes. They stay reserved until freed.
        for array in image.inputs.values():
            weakref.finalize(array, budget.reserve(array.nbytes).release)
        with self._lock:
            self._cache.put(image.key, image, image.size)
