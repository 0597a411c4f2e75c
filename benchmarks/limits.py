"""The most tokens per second that a machine's bandwidth and arithmetic allow in a cell."""

import msgspec

from benchmarks.models import Shape
from benchmarks.workloads import Workload
from tailrace.backends.interface import Limits


def best_limits(readings: list[Limits]) -> Limits:
    return Limits(*map(max, zip(*map(msgspec.structs.astuple, readings), strict=True)))


def limit_tokens_per_second(
    limits: Limits,
    shape: Shape,
    workload: Workload,
    *,
    weight_bytes: int,
    quantized: bool,
    kv_value_bytes: int,
) -> float:
    """Each step takes the longer of its reading and its arithmetic. Attention runs at the 16-bit rate."""
    hidden, layers, requests = shape.hidden_size, shape.num_hidden_layers, workload.requests
    kv_weights = hidden * shape.kv_width
    layer_weights = kv_weights + 2 * hidden * hidden + 3 * hidden * shape.intermediate_size
    matmul_rate = limits.int8_ops_per_s if quantized else limits.float_ops_per_s

    def step_seconds(rows: int, context: int) -> float:
        """Each request computes the last `rows` positions of `context`."""
        # Rows before the last need nothing from the last layer but their keys and values.
        products = (rows - 1) * ((layers - 1) * layer_weights + kv_weights)
        products += layers * layer_weights + hidden * shape.vocab_size
        attended = (layers - 1) * rows * (2 * context - rows + 1) / 2 + context
        arithmetic = 2 * requests * (products / matmul_rate + 2 * hidden * attended / limits.float_ops_per_s)
        kv_bytes = requests * context * shape.kv_values_per_token * kv_value_bytes
        return max(arithmetic, (weight_bytes + kv_bytes) / limits.read_bytes_per_s)

    prompt = workload.prompt_tokens
    prefill = step_seconds(prompt, prompt)
    decode = sum(step_seconds(1, prompt + step) for step in range(1, workload.new_tokens))
    if workload.counted == "steps":
        return requests * (workload.new_tokens - 1) / decode
    return requests * (prompt if workload.counted == "prompt" else workload.new_tokens) / (prefill + decode)
