"""A kernel call held as data, so that it can be compiled ahead, run, or captured."""

from collections.abc import Callable, Iterable
from typing import Any

import triton
from torch import Tensor

IS_INTERPRETED: bool = triton.knobs.runtime.interpret


class Launch:
    __slots__ = ("arguments", "grid", "kernel", "options")

    def __init__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        # FMA fusion may differ between tile shapes, which would make results depend on the batch size.
        self.options = {**options, "enable_fp_fusion": False}

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options)

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options)


class TorchCall(Launch):
    """A call into torch among the kernels. It is captured like them, and has nothing to compile."""

    __slots__ = ()

    def __init__(self, function: Callable[..., object], *arguments: Any, **options: Any) -> None:
        self.kernel, self.grid, self.arguments, self.options = function, (), arguments, options

    def __call__(self) -> None:
        self.kernel(*self.arguments, **self.options)


def strided(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """Each tensor and its row stride, as kernels take them."""
    return [part for tensor in tensors for part in (tensor, 0 if tensor is None else tensor.stride(0))]


def run_all(launches: Iterable[Launch]) -> None:
    for launch in launches:
        launch()


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
