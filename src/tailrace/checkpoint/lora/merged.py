"""Adds the adapter that lies beside a model's weights to them, a few rows at a time as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.lora.adapter import CONFIG_FILE, PeftAdapter, Update
from tailrace.checkpoint.source import Source
from tailrace.checkpoint.tensor import ExpandingRef, TensorRef
from tailrace.errors import CheckpointError

_TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS")


@dataclass(frozen=True, kw_only=True)
class _Merged(TensorRef):
    """A float32 matrix plus its update."""

    is_derived: ClassVar[bool] = True
    base: TensorRef
    update: Update = field(compare=False, repr=False)

    def rows(self, start: int, stop: int) -> Self:
        update = self.update._replace(up=self.update.up[start:stop])
        return replace(super().rows(start, stop), base=self.base.rows(start, stop), update=update)

    def read(self) -> NDArray[np.float32]:
        return self.base.read() + self.update.up @ self.update.down

    def stored(self) -> NDArray[np.uint8]:
        return self.read().view(np.uint8)

    def check_quantizable(self, format: str) -> None:
        self.base.check_quantizable(format)


@dataclass(frozen=True, kw_only=True)
class _MergedNarrow(_Merged, ExpandingRef):
    """Of any other matrix. It is loaded as float16, since bfloat16 would round much of an update away."""

    def expanded(self, dtype: str) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            values = self.read().astype(dtype, copy=False)
        if not np.isfinite(values).all():
            raise CheckpointError(
                f"With its adapter, tensor {self.name!r} has values beyond {dtype}. Set dtype to float32."
            )
        return values


def with_adapter_merged(source: Source, tensors: Mapping[str, TensorRef]) -> dict[str, TensorRef]:
    # transformers stacks routed experts into one tensor, so an adapter does not name them as the file does.
    shapes = {
        name.removesuffix(".weight"): (tensor.shape[0], tensor.shape[1])
        for name, tensor in tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and "experts" not in name.split(".")
    }
    try:
        adapter = PeftAdapter(source, _TASKS)
        # The file may hold modules that training never saw, such as a vision tower or MTP layers.
        adapter.check_fit(shapes, may_omit=True)
        updates = adapter.read()
    except CheckpointError as error:
        raise CheckpointError(
            f"{source.name} has an adapter beside its weights, which cannot be applied. {error} Save the "
            "result of PEFT's merge_and_unload to a new folder or, to serve the weights alone, move "
            f"{CONFIG_FILE} away."
        ) from None
    merged = dict(tensors)
    for module, update in updates.items():
        base = tensors[f"{module}.weight"]
        kind, dtype = (_Merged, "float32") if base.dtype == "float32" else (_MergedNarrow, "merged")
        place = base.name, base.path, 0, base.nbytes, dtype, base.shape
        merged[base.name] = kind(*place, base=base, update=update)
    return merged
