import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tailrace.ops.interface import Floats, Integers

BLOCK: int

def instruction_sets() -> list[str]: ...

class ThreadPool:
    def __init__(self, threads: int, nodes: list[list[int]], /) -> None: ...
    def keep_for_ever(self) -> None: ...

class Device:
    has_int16: bool
    def __init__(self, instruction_set: str, pool: ThreadPool, /) -> None: ...

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    q8_0 = 3
    q4_0 = 4
    q4_1 = 5
    q5_0 = 6
    q5_1 = 7
    q4_k = 8
    q5_k = 9
    q6_k = 10
    iq4_nl = 11
    mxfp4 = 12
    iq4_xs = 13
    q2_k = 14
    q3_k = 15
    iq1_s = 16
    iq1_m = 17
    iq2_xxs = 18
    iq2_xs = 19
    iq2_s = 20
    iq3_xxs = 21
    iq3_s = 22
    tq1_0 = 23
    tq2_0 = 24
    q1_0 = 25
    q2_0 = 26
    nvfp4 = 27
    fp8 = 28
    block_fp8 = 29
    mixed = 30
    int16 = 31
    int12 = 32

def set_codebook(format: Format, ranks: NDArray[np.uint8], /) -> None: ...
def measure_limits(device: Device, memory_bytes: int, /) -> tuple[float, float, float]: ...

class InputFile:
    def __init__(self, path_or_bytes: str | NDArray[np.uint8], /) -> None: ...

class Source:
    def __init__(
        self, file: InputFile, offset: int, format: Format, rows: int, interleaved_head: int, /
    ) -> None: ...

class Matrix:
    inputs: int
    outputs: int
    bytes: int
    is_int16: bool
    rounds_scales: bool
    largest_code: int
    def prefer_int16(self) -> None: ...
    def keep_format(self) -> None: ...
    def __init__(
        self,
        device: Device,
        format: Format,
        sources: Sequence[Source],
        inputs: int,
        gated: bool,
        bias: Floats | None,
    ) -> None: ...

def load_matrices(device: Device, matrices: Sequence[Matrix], /) -> None: ...

class Adapter:
    def add(self, base: Matrix, down: Matrix, up: Sequence[tuple[int, int, Floats]], /) -> None:
        """Each block of `up` comes after its first row and its first rank."""

class KvCache:
    def __init__(self, layers: int, heads: int, head_dim: int, format: Format, blocks: int, /) -> None: ...
    def memory(self) -> NDArray[np.uint8]:
        """No copy: a row for each block."""
    @staticmethod
    def block_bytes(layers: int, heads: int, head_dim: int, format: Format, /) -> int: ...

class Rows(enum.Enum):
    tokens = 0
    wanted = 1

class Segment:
    """Also has one method for each op, taking (rows, y, *inputs, **settings), that appends it."""

    def __init__(self, device: Device, /) -> None: ...
    def run(
        self,
        tokens: int,
        wanted_count: int = 0,
        ids: Integers | None = None,
        positions: Integers | None = None,
        slots: Integers | None = None,
        wanted: Integers | None = None,
        block_tables: Integers | None = None,
        types: Integers | None = None,
        ends: Integers | None = None,
        history: Integers | None = None,
        seconds: NDArray[np.float64] | None = None,
        adapters: Sequence[Adapter] = (),
        adapter_ids: Integers | None = None,
        replays: Integers | None = None,
    ) -> None: ...

class SamplingSettings:
    def __init__(
        self,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        logit_bias: Sequence[tuple[int, float]],
        seed: int,
        choice: int,
        prompt_length: int,
        min_tokens: int,
        stop_tokens: Sequence[int],
        logprobs: int,
        prompt_logprobs: int,
    ) -> None: ...

class Sampler:
    def __init__(self, device: Device, slots: int, vocabulary: int) -> None: ...
    def configure(self, slot: int, settings: SamplingSettings, /) -> None: ...
    def restrict(self, slot: int, allowed: Integers, first_position: int, /) -> None: ...
    def run(
        self,
        logits: Floats,
        slots: Integers,
        positions: Integers,
        history: Integers,
        tokens: Integers,
        logprobs: Floats,
        ranks: Integers,
        top_ids: Integers,
        top_logprobs: Floats,
    ) -> None: ...
