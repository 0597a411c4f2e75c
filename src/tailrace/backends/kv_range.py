"""Checks that the KV cache's format can hold a model's keys and values, with or without an adapter."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tailrace.errors import CheckpointError, ConfigError
from tailrace.layers.decoder import MtpModule
from tailrace.models.target import Model
from tailrace.ops.graph import Tracer
from tailrace.ops.interface import Floats, LoraUpdate, Matrix, Vector
from tailrace.ops.kv_ranges import NARROW_FORMATS, KvRanges, Multiply

if TYPE_CHECKING:
    from tailrace.backends.ranks.peers import Peers

MatrixUpdates: TypeAlias = Sequence[tuple[Matrix, Sequence[LoraUpdate]]]
AdapterCheck: TypeAlias = Callable[[MatrixUpdates], None]

# So that an ordinary adapter is not refused on a model that only just fits int16.
ADAPTER_SLACK = {"int16": 4}


class KvRangeCheck:
    def __init__(
        self,
        model: Model,
        mtp_module: MtpModule | None,
        multiply: Multiply,
        read: Callable[[Vector], Floats] = np.asarray,
    ) -> None:
        self._model, self._mtp_module, self._multiply, self._read = model, mtp_module, multiply, read

    def why_unfit(self, format: str, peers: "Peers | None" = None) -> str | None:
        """Each rank checks its own part of the model, and all get the same answer."""
        reason = self._why_unfit(format, self._multiply)
        return reason if peers is None else peers.first_fault(reason)

    def check_adapter(self, formats: Sequence[str], matrices: MatrixUpdates) -> None:
        """The cache's type was settled for the base model, so an adapter that outgrows it is refused."""
        updates = {id(matrix): own for matrix, own in matrices}

        def multiply(x: Floats, matrix: Matrix) -> Floats:
            y = self._multiply(x, matrix).copy()
            for first_row, down, up in updates.get(id(matrix), ()):
                # Unlike BLAS, einsum starts no threads, which would compete with a running step.
                y[:, first_row : first_row + len(up)] += np.einsum(
                    "nr,or->no", np.einsum("ni,ri->nr", x, down), up
                )
            return y

        for format in formats:
            if reason := self._why_unfit(format, multiply, ADAPTER_SLACK.get(format, 1)):
                raise CheckpointError(
                    f"The adapter does not fit the KV cache: with it, {reason}. Serve the model with "
                    "dtype float32 and no kv_cache_config.dtype, or merge the adapter into it."
                )

    def _why_unfit(self, format: str, multiply: Multiply, slack: float = 1) -> str | None:
        if format not in NARROW_FORMATS:
            return None
        model, mtp_module, tracer = self._model, self._mtp_module, Tracer()
        states = (mtp_module or model).forward(tracer, model.embed(tracer))
        if mtp_module is not None:
            mtp_module.predict(tracer, states, model.embed(tracer))
        return KvRanges(tracer.nodes, model.cache_shape.head_dim, multiply, self._read).why_unfit(
            format, slack
        )


def refusal(format: str, reason: str) -> ConfigError:
    """For a format that the options ask for, which is therefore not replaced by a wider one."""
    return ConfigError(f"kv_cache_config.dtype '{format}' cannot be used: {reason}. Leave it out.")
