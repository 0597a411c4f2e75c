from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


class RmsNorm:
    def __init__(self, weights: Weights, module: str, size: int, epsilon: float, offset: float = 0) -> None:
        self.weight = weights.vector(f"{module}.weight", size, plus=offset)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


class LayerNorm:
    def __init__(self, weights: Weights, module: str, size: int, epsilon: float) -> None:
        self.weight = weights.vector(f"{module}.weight", size)
        self.bias = weights.vector(f"{module}.bias", size)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
