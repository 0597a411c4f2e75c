import numpy as np

from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class RmsNorm:
    def __init__(
        self, weights: Weights, module: str, size: int, epsilon: float, offset: float = 0, runs: int = 1
    ) -> None:
        """Each of `runs` runs of `size` columns has weights of its own."""
        self.weight = weights.vector(f"{module}.weight", runs * size, plus=offset)
        self.epsilon, self.size = epsilon, size

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon, self.size)


class LayerNorm:
    def __init__(self, weights: Weights, module: str, size: int, epsilon: float, bias: bool = True) -> None:
        self.weight = weights.vector(f"{module}.weight", size)
        self.bias = weights.constant(
            weights.values(f"{module}.bias", size) if bias else np.zeros(size, np.float32)
        )
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
