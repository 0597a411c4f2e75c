"""Keeps a backend's memory once the GPU has faulted."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# After a fault, freeing pinned memory aborts the process, before open requests have their errors.
never_freed: list[object] = []


class NotesFaults:
    _has_faulted = False
    """If so, `close` must free nothing."""

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except torch.AcceleratorError as error:
            self._has_faulted = True
            never_freed.append((self, error))
            raise
