"""Binds graph ops to the C++ kernels, and runs them eagerly."""

from typing import Any

import numpy as np

from tailrace.ops.cpu import _native
from tailrace.ops.cpu.cache import CpuCache
from tailrace.ops.cpu.device import CpuDevice
from tailrace.ops.graph import NamedOps, Rows
from tailrace.ops.interface import Batch, Floats


def append_op(
    segment: _native.Segment,
    op: str,
    rows: Rows,
    arrays: list[Floats],
    settings: dict[str, Any],
    cache: CpuCache | None,
) -> None:
    """Appends an op to a native segment. `arrays` has the output, and then the inputs."""
    settings = dict(settings)
    match op:
        case "embedding":
            settings["table"] = settings["table"].parts[0]
        case "ngram_embedding":
            settings["table"] = settings["table"].sources
        case "full_attention":
            op, settings = "paged_attention", {"layer": 0, "window": 0, "sees_ahead": True, **settings}
    for name in settings.keys() & {"gate_up", "down", "matrices"}:
        settings[name] = [each.parts[0] for each in settings[name]]
    if op == "paged_attention" or "owner" in settings:
        if cache is None:
            raise ValueError(f"{op} needs a cache")
        settings |= (
            cache.of_owner(settings.pop("owner"))
            if "owner" in settings
            else cache.of_layer(settings["layer"])
        )
    getattr(segment, op)(_native.Rows[rows.name], *arrays, **settings)


class EagerOps(NamedOps):
    """Runs each op on the caller's float32 arrays, without copying them.

    Only ops that read ids, positions or the cache need `batch` and `cache`.
    """

    def __init__(self, device: CpuDevice, batch: Batch | None = None, cache: CpuCache | None = None) -> None:
        self._cache = cache
        self._device = device
        self._batch = batch

    def _apply(self, op: str, width: int, *inputs: Floats, **settings: Any) -> Floats:
        if inputs:
            rows = len(inputs[0])
        elif self._batch is not None:
            rows = len(self._batch.ids)
        else:
            raise ValueError(f"{op} needs a batch")
        if op == "given":
            return np.zeros((rows, width), np.float32)
        y = np.empty((rows, width), np.float32)
        segment = _native.Segment(self._device.native)
        append_op(segment, op, Rows.tokens, [y, *inputs], settings, self._cache)
        segment.run(rows, 0, *(self._batch or ()))
        return y

    def _width(self, x: Floats) -> int:
        return int(x.shape[1])

    def _columns(self, x: Floats, start: int, stop: int) -> Floats:
        return x[:, start:stop]
