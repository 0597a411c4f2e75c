"""The tensors that a target would take, from its config alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tailrace.checkpoint import ModelConfig, TensorRef
from tailrace.layers.shard import WHOLE, Shard
from tailrace.layers.weights import Weights
from tailrace.ops import Matrix, WeightStore
from tailrace.ops.interface import Floats


class ImaginedWeights(Weights):
    """Has whatever tensor is asked for, in the published form, and notes it in `asked`. None can be read."""

    def __init__(
        self, config: ModelConfig, store: WeightStore, shard: Shard = WHOLE, quantization: str | None = None
    ) -> None:
        super().__init__({}, store, shard, quantization)
        stored = config.value("quantization_config", dict[str, Any] | None, None) or {}
        self._has_mxfp4 = stored.get("quant_method") == "mxfp4"
        self.asked: dict[str, TensorRef] = {}

    def __contains__(self, name: str) -> bool:
        is_of_prediction_layer = name.endswith((".eh_proj.weight", ".fc_hidden.weight"))
        return is_of_prediction_layer or (self._has_mxfp4 and name.endswith("_blocks"))

    def tensor(self, name: str, *shape: int, supported: Sequence[str] = ()) -> TensorRef:
        dtype = supported[0] if supported and supported[0] in ("U8", "I64") else "bfloat16"
        size = math.prod(shape) * {"U8": 1, "I64": 8, "bfloat16": 2}[dtype]
        self.asked[name] = TensorRef(name, Path(), 0, size, dtype, shape)
        return self.asked[name]

    def values(self, name: str, *shape: int) -> Floats:
        return np.zeros(self.tensor(name, *shape).shape, np.float32)

    def integers(self, name: str, size: int) -> list[int]:
        self.tensor(name, size, supported=["I64"])
        return [1] * size

    def table(self, module: str, least_rows: int, width: int) -> Matrix:
        return self._store.table([self.tensor(f"{module}.weight", least_rows, width)])
