"""Runs functions of the op interface on the kernels: on the card if there is one, else interpreted."""

import gguf
import numpy as np
import torch

from tailrace.ops.cuda import CudaStore, KvCache, Plan, StepShape, Trace, open_device
from tailrace.ops.cuda.attention import Attention
from tailrace.ops.cuda.launch import IS_INTERPRETED, run_all

ON_CARD = not IS_INTERPRETED
DEVICE = open_device()
DTYPES = ["float32", "float16"] + ["bfloat16"] * ON_CARD
HALF = DTYPES[-1]
# Half a unit in the last place.
ROUNDING = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8}


def rounded(values, dtype):
    return torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()


def through_fp8(values):
    values = torch.from_numpy(values)
    scales = values.abs().amax(1, keepdim=True) / 448
    return ((values / scales).to(torch.float8_e4m3fn).float() * scales).numpy()


def as_blocks(values, format):
    """By the gguf package, whose codes are llama.cpp's. Returns the blocks, and their values."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    blocks = gguf.quantize(np.pad(values, ((0, 0), (0, -values.shape[1] % 32))), kind)
    return blocks, gguf.dequantize(blocks, kind)[:, : values.shape[1]]


def assert_close(actual, expected, dtype, roundings=2):
    """Each row, by its norm. Float32 gets room for long sums. NaN never passes."""
    error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.all(error < max(roundings * ROUNDING[dtype], 5e-6)), error.max()


def load(parts, bias=None, gated=False, **options):
    """A matrix, and the type of its activations."""
    store = CudaStore(DEVICE, **options)
    matrix, dtype = store.matrix(parts, bias, gated=gated), store.settle()
    store.load()
    return matrix, str(dtype).removeprefix("torch.")


def run_rows(function, x, dtype, output_dtype=None):
    trace = Trace.of_rows(function, x.shape[1])
    plan = Plan(DEVICE, trace, getattr(torch, dtype), len(x) + 1, output_dtype=output_dtype)
    plan.output.fill_(np.nan)
    plan.inputs[0].fill_(np.nan)[:-1].copy_(torch.from_numpy(x))
    run_all(plan.launches(StepShape(len(x), len(x))))
    assert plan.output[-1].isnan().all(), "a row past the last was written"
    return plan.output[:-1].float().cpu().numpy().copy()


class Stepper:
    """Steps of one function, over a cache of NaN whose blocks are given out in a random order."""

    def __init__(self, function, dtype, shape, query_width, *, slots, context, kv_dtype=None, max_singles=99):
        dtype, blocks = getattr(torch, dtype), slots * -(-context // 32)
        sizes = {"slots": slots, "context": context, "max_rows": slots * context, "max_singles": max_singles}
        attention = Attention(DEVICE, dtype, shape, query_width, **sizes)
        attention.cache = KvCache(DEVICE, shape, kv_dtype or dtype, blocks)
        for tensor in (each for layer in attention.cache.layers for each in layer if each is not None):
            tensor.view(torch.uint8).fill_(255)
        self.block_tables = np.random.default_rng(1).permutation(blocks).astype(np.int32).reshape(slots, -1)
        self.tables, self.cache = attention.tables, attention.cache
        self.tables.block_tables[:slots].copy_(torch.from_numpy(self.block_tables))
        self.plan = Plan(DEVICE, Trace.of_step(function), dtype, slots * context, attention)

    def run(self, batch, counts):
        self.tables.history[batch.slots, batch.positions] = DEVICE.upload(batch.ids)
        self.plan.output.fill_(np.nan)
        run_all(
            self.plan.launches(
                self.tables.write(batch.positions, batch.slots, batch.wanted, np.int32(counts))
            )
        )
        return self.plan.output[: len(batch.wanted)].float().cpu().numpy().copy()
