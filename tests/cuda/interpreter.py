"""Makes Triton's interpreter round as a GPU does, and spares it work that changes no result."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

TYPES = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}


def as_torch(handle):
    return torch.from_numpy(np.array(handle.data)).view(TYPES[handle.dtype.scalar])


def convert(_, source, kind, rounding):
    """Its own casts to FP8 drop the carry of a rounding."""
    converted = as_torch(source).to(TYPES[kind.scalar])
    data = converted.view(torch.uint8) if converted.dtype.itemsize == 1 else converted
    return interpreter.TensorHandle(data.numpy(), kind.scalar)


def dot(_, a, b, sums, *options):
    """As a tensor core adds: 16 products at a time, with one rounding. BLAS has an order for each shape."""
    a, b, result = as_torch(a).double().numpy(), as_torch(b).double().numpy(), sums.data
    for first in range(0, len(b), 16):
        result = (result + a[:, first : first + 16] @ b[first : first + 16]).astype(np.float32)
    return interpreter.TensorHandle(result, tl.float32)


@cache
def prepared(helper):
    interpreter._patch_lang(helper.fn)
    return helper.rewrite()


def call_helper(helper, *arguments, **options):
    """Its own patches the language again for each call, though the launch has done so."""
    return prepared(helper)(*arguments, **options)


def install():
    interpreter.InterpretedFunction.__call__ = call_helper
    # It computes these checks, and then drops them unless it debugs.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpreterBuilder.create_fp_to_fp = convert
    interpreter.InterpreterBuilder.create_dot = dot
