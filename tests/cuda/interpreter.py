"""Makes Triton's interpreter round as we expect a GPU to, and spares it work that changes no result.

`tl.dot` is replaced by a sum in a fixed order, so here a row's result cannot depend on the shape of its tile.
Interpreted, a test that compares bits therefore proves only our half of batch invariance: kernels and engine
give `tl.dot` the same operands, and add its results, in the same order. Such tests have `order` in their
names. That tensor cores keep the other half is shown only when `make gpu-check` runs them on a GPU.
A child process runs the stock interpreter.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton import knobs
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

TYPES = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}
BLOCK_TYPES = {}


def as_torch(handle):
    return torch.from_numpy(np.array(handle.data)).view(TYPES[handle.dtype.scalar])


def convert(_, source, kind, rounding):
    """Its own casts to FP8 drop the carry of a rounding."""
    converted = as_torch(source).to(TYPES[kind.scalar])
    data = converted.view(torch.uint8) if converted.dtype.itemsize == 1 else converted
    return interpreter.TensorHandle(data.numpy(), kind.scalar)


def as_float64(handle):
    """numpy has no FP8, but is much quicker than torch with the rest."""
    if handle.data.dtype.kind == "f":
        return handle.data.astype(np.float64)
    return as_torch(handle).double().numpy()


def dot(_, a, b, sums, *options):
    """Our model of a tensor core: 16 products at a time, with one rounding. BLAS's order varies by shape."""
    a, b, result = as_float64(a), as_float64(b), sums.data
    for first in range(0, len(b), 16):
        result = (result + a[:, first : first + 16] @ b[first : first + 16]).astype(np.float32)
    return interpreter.TensorHandle(result, tl.float32)


@cache
def patch_language_for_good(function, patch=interpreter._patch_lang):
    """Its own patches the language for each launch, and undoes that for a compiler that never runs here."""
    patch(function)
    return interpreter._LangPatchScope()


@cache
def prepared(helper):
    patch_language_for_good(helper.fn)
    return helper.rewrite()


def call_helper(helper, *arguments, **options):
    return prepared(helper)(*arguments, **options)


def init_block_type(self, element_ty, shape, init=tl.block_type.__init__):
    """Triton's own constructor runs, with its checks, once for each type."""
    key = element_ty.name, *shape
    if key not in BLOCK_TYPES:
        init(self, element_ty, shape)
        BLOCK_TYPES[key] = self
    self.__dict__.update(BLOCK_TYPES[key].__dict__)


@cache
def shape_and_size(sizes):
    return tl.tuple([tl.constexpr(size) for size in sizes]), tl.constexpr(math.prod(sizes))


def init_tensor(self, handle, type):
    self.handle, self.type, self.dtype = handle, type, type.scalar
    self.shape, self.numel = shape_and_size(tuple(type.shape.values) if type.is_block() else ())


def broadcast(semantic, a, b, general=TritonSemantic.broadcast_impl_value):
    return (a, b) if a.shape is b.shape else general(semantic, a, b)


def reuse_types():
    """Most of its time would go into building the same few types and shapes again for every operation."""
    tl.block_type.__init__ = init_block_type
    tl.tensor.__init__ = init_tensor
    TritonSemantic.broadcast_impl_value = broadcast
    numpy_type, of_scalar = interpreter._get_np_dtype, cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (numpy_type if kind.scalar.is_ptr() else of_scalar)(kind.scalar)


def install():
    if not knobs.runtime.interpret:
        return
    reuse_types()
    interpreter._patch_lang = patch_language_for_good
    interpreter.InterpretedFunction.__call__ = call_helper
    # It computes these checks, and then drops them unless it debugs.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter.InterpreterBuilder.create_fp_to_fp = convert
    interpreter.InterpreterBuilder.create_dot = dot
