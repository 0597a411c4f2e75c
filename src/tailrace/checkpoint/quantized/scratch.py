"""A file in memory through which derived tensors pass, a few at a time, to code that reads by offset."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, TypeVar

from tailrace.checkpoint.quantized.bits import rows_for
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef
from tailrace.errors import CheckpointError

Reader = TypeVar("Reader")

# Small matrices share a batch, so that they can share huge pages.
BATCH_BYTES = 64 * 2**20
_TASK_WEIGHTS = 2**22
# More would only wait for the GIL.
_MOST_THREADS = 8


class ScratchFile(Generic[Reader]):
    """Places are handed out at once. Each batch of them is written only when `batches` reaches it."""

    def __init__(self) -> None:
        # Some builds of Python lack memfd_create.
        has_memfd = hasattr(os, "memfd_create")
        self._file = open(os.memfd_create("weights"), "r+b") if has_memfd else tempfile.TemporaryFile()  # noqa: SIM115
        self._path = Path(f"/dev/fd/{self._file.fileno()}")
        self._batches: list[tuple[list[tuple[TensorRef, TensorRef]], list[Reader]]] = []
        self._end = 0

    def place(self, parts: Sequence[TensorRef], floats: str) -> list[TensorRef]:
        """One reader's parts as plain tensors. Those that expand become `floats`: float16 or float32."""
        if not self._batches or self._end >= BATCH_BYTES:
            self._batches.append(([], []))
            self._end = 0
        return [self._place(part, floats) if part.is_derived else part for part in parts]

    def add_reader(self, reader: Reader) -> None:
        """Names what reads the parts that were placed last."""
        self._batches[-1][1].append(reader)

    def batches(self, threads: int) -> Iterator[list[Reader]]:
        """The readers whose parts are in the file now. At the end the file is emptied and closed."""
        with self._file, ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
            try:
                for placed, readers in self._batches:
                    list(pool.map(self._write, [task for pair in placed for task in _tasks(*pair)]))
                    yield readers
            finally:
                self._file.truncate(0)  # Readers may keep it open.

    def _place(self, part: TensorRef, floats: str) -> TensorRef:
        dtype, nbytes = part.dtype, part.nbytes
        if isinstance(part, ExpandingRef):
            dtype, nbytes = floats, math.prod(part.shape) * {"float16": 2, "float32": 4}[floats]
        place = TensorRef(part.name, self._path, self._end, nbytes, dtype, part.shape)
        self._batches[-1][0].append((part, place))
        self._end += nbytes
        return place

    def _write(self, task: tuple[TensorRef, TensorRef]) -> None:
        part, place = task
        values = part.expanded(place.dtype) if isinstance(part, ExpandingRef) else part.stored()
        data, done = values.data.cast("B"), 0
        try:
            while done < len(data):
                done += os.pwrite(self._file.fileno(), data[done:], place.offset + done)
        except OSError as error:
            raise CheckpointError(f"Cannot convert tensor {part.name!r}: {error.strerror}.") from None


def _tasks(part: TensorRef, place: TensorRef) -> Iterator[tuple[TensorRef, TensorRef]]:
    rows, inputs = part.shape
    step = rows_for(_TASK_WEIGHTS, inputs)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        yield part.rows(start, stop), place.rows(start, stop)
