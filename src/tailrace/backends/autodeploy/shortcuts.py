"""Gives the commonest small modules a `forward` that is one call.

Between two products the weights sweep the processor's caches, so each of torch's small ops costs
several times what it does in a loop.
"""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tailrace.backends.autodeploy.cpu import CpuKernels
from tailrace.backends.autodeploy.weights import Weight

# From where epsilon matters to where any clamp would.
_TRIED_SIZES = torch.tensor([[1e-4], [1e-2], [1.0], [1e3]])


def take_shortcuts(model: nn.Module, kernels: CpuKernels) -> None:
    for module in model.modules():
        if (forward := _product(module, kernels) or _rms_norm(module, kernels)) is not None:
            module.forward = forward


def _product(module: nn.Module, kernels: CpuKernels) -> Callable[[Tensor], Tensor] | None:
    if type(module) is not nn.Linear or module.bias is not None or not isinstance(module.weight, Weight):
        return None
    stored = module.weight.stored
    return partial(kernels.linear, matrix=stored.packed[0]) if stored.use == "rows" else None


@torch.inference_mode()
def _rms_norm(module: nn.Module, kernels: CpuKernels) -> Callable[[Tensor], Tensor] | None:
    """Families store the weights in their own ways, so they are read from what the module does."""
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_likely = (
        type(module).__name__.endswith("RMSNorm") and len(inspect.signature(module.forward).parameters) == 1
    )
    # A buffer of that name may be a dummy, of another width than the input.
    if not (
        is_likely and isinstance(epsilon, float) and isinstance(weight, nn.Parameter) and weight.ndim == 1
    ):
        return None
    x = (
        torch.randn(1, len(_TRIED_SIZES), len(weight), generator=torch.Generator().manual_seed(0))
        * _TRIED_SIZES
    )
    try:
        ours = partial(
            kernels.rms_norm, weight=module(torch.full_like(x, 2.0**30))[0, 0].numpy().copy(), epsilon=epsilon
        )
        return ours if torch.allclose(ours(x), module(x), rtol=1e-5, atol=0) else None
    except (RuntimeError, ValueError, TypeError):  # It wants another shape.
        return None
