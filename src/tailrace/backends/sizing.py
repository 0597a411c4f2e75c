"""Settles the context length, the step size and the KV pool from the options and the free memory."""

import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec.structs import replace

from tailrace.backends.interface import RecentPool, StepCost
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.host import format_bytes

if TYPE_CHECKING:
    from tailrace.ops.caches import CacheLayout
    from tailrace.ops.graph import Node

logger = logging.getLogger(__name__)

BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "q8_0": 34 / 32, "q4_0": 18 / 32}
DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
# On the CPU only blocks in use take memory. A GPU's pool is allocated whole, so all of it may as well cache.
DEFAULT_REUSE_BYTES = {"cpu": 2 * 2**30, "cuda": 2**62}
# Memory is shared out between the two pools for sequences of this many tokens.
USUAL_LENGTH = 4096
KEYS_PER_WINDOWED_BLOCK = 4
# The state that a chunk starts from, its snapshot and its last.
FEWEST_STATES = 3
# A context that nobody asked for is lowered before the recent pool gets too small for so many sequences.
FEWEST_SEQUENCES = 16


class Contexts(Protocol):
    @property
    def default_context(self) -> int: ...

    @property
    def longest_context(self) -> int: ...


class Sizes(NamedTuple):
    max_seq_len: int
    max_num_tokens: int
    block_count: int
    recent: RecentPool | None = None

    def pool_bytes(self, block_bytes: int) -> int:
        return self.block_count * block_bytes + (
            self.recent.block_count * self.recent.block_bytes if self.recent else 0
        )


class RecentNeed(NamedTuple):
    """As in `RecentPool`."""

    window: int
    block_bytes: int

    @classmethod
    def of(cls, layout: "CacheLayout", windowed_block_bytes: int) -> "RecentNeed | None":
        if layout.states:
            return cls(0, layout.state_bytes)
        return cls(layout.window, windowed_block_bytes) if layout.windowed_layers else None


def reusable_blocks(args: LlmArgs, device: str, block_bytes: int, recent: RecentPool | None = None) -> int:
    asked = args.kv_cache_config.max_reuse_bytes
    allowed = DEFAULT_REUSE_BYTES[device] if asked is None else asked
    if recent and not block_bytes:  # Every layer has a window, so these blocks have only keys.
        return recent.reusable * KEYS_PER_WINDOWED_BLOCK
    return (allowed - (recent.reusable * recent.block_bytes if recent else 0)) // block_bytes


def wanted_context(args: LlmArgs, model: Contexts) -> int:
    context = args.max_seq_len or model.default_context
    if context > model.longest_context:
        raise ConfigError(
            f"max_seq_len is {context}, but the model's context ends at {model.longest_context} tokens."
        )
    return context


def step_tokens(args: LlmArgs, device: str, context: int) -> int:
    default = (
        max(DEFAULT_STEP_TOKENS[device], args.max_batch_size) if args.enable_chunked_prefill else context
    )
    return args.max_num_tokens or default


def choose_sizes(
    args: LlmArgs,
    model: Contexts,
    *,
    device: str,
    block_size: int,
    block_bytes: int,
    free_bytes: int,
    recent: RecentNeed | None = None,
) -> Sizes:
    """`free_bytes` is what is left beside the weights."""
    context = wanted_context(args, model)
    cache = args.kv_cache_config
    free_bytes = max(0, free_bytes - cache.reserved_bytes)
    memory = "free memory that is not set aside" if cache.reserved_bytes else "free memory"
    byte_limits = {
        f"the {format_bytes(free_bytes)} of {memory}": int(free_bytes * cache.free_gpu_memory_fraction)
    }
    if cache.max_bytes is not None:
        byte_limits["kv_cache_config.max_bytes"] = cache.max_bytes
    cause, budget = min(byte_limits.items(), key=lambda limit: limit[1])
    if recent is None:
        pool, blocks = None, budget // block_bytes
    else:
        pool, blocks = _share_out(args, device, recent, context, block_size, block_bytes, budget)
    if cache.max_tokens is not None and cache.max_tokens // block_size < blocks:
        cause, blocks = "kv_cache_config.max_tokens", cache.max_tokens // block_size
    if blocks < 1:
        size = block_bytes + (recent.block_bytes * (1 if recent.window else FEWEST_STATES) if recent else 0)
        raise ConfigError(f"One KV block ({block_size} tokens, {size} bytes) does not fit in {cause}.")
    context = _lower(args, context, blocks * block_size, f"the KV pool that fits in {cause}")

    tokens = step_tokens(args, device, context)
    if not args.enable_chunked_prefill:
        context = _lower(args, context, tokens, "max_num_tokens, without chunked prefill,")

    usable = args.max_batch_size * -(-context // block_size) + reusable_blocks(
        args, device, block_bytes, pool
    )
    blocks = min(blocks, usable, 2**31 - 2)
    pool = pool and replace(pool, block_count=min(pool.block_count, max(blocks, FEWEST_STATES)))
    return Sizes(context, tokens, blocks, pool)


def _share_out(
    args: LlmArgs, device: str, need: RecentNeed, context: int, block_size: int, whole_bytes: int, budget: int
) -> tuple[RecentPool, int]:
    """The recent pool, and the blocks of the whole one that the rest of the budget holds."""
    window, size = need
    context_blocks = -(-context // block_size)
    step_blocks = -(-step_tokens(args, device, context) // block_size)
    if window:
        held = -(-(window - 1) // block_size) + 1
        fewest = held + (1 if args.enable_chunked_prefill else step_blocks)
        # Twice what running sequences need, so that the prefix cache has windows for its blocks.
        share = min(1, max(0.25, 2 * held * block_size / min(context, USUAL_LENGTH)))
    else:
        held, fewest, share = 2, FEWEST_STATES, min(1, whole_bytes / size) or 1
    per_recent_block = size + math.ceil(whole_bytes / share)
    reusable = reusable_blocks(args, device, per_recent_block)
    beside_context = (budget - context_blocks * whole_bytes) // size
    if args.max_seq_len is None:
        batch = min(args.max_batch_size, FEWEST_SEQUENCES)
        beside_context = max(beside_context, batch * (held + 1) + (step_blocks if window else 0))
    count = min(
        budget // per_recent_block,
        beside_context,
        args.max_batch_size * (held + 1) + step_blocks + reusable,
    )
    count = max(count, fewest)
    blocks = (budget - count * size) // whole_bytes if whole_bytes else 2**31 * (count * size <= budget)
    if window and blocks < count:  # Too little memory for windows to save any.
        count = blocks = budget // (whole_bytes + size)
    pool = RecentPool(
        window=window, per_sequence=held, block_count=count, block_bytes=size, reusable=min(reusable, count)
    )
    return pool, blocks


def guess_cost(forward: Iterable["Node"], logits: Iterable["Node"], multiply_adds_per_s: float) -> StepCost:
    from tailrace.backends.meter import multiply_adds

    per_token, per_position = map(sum, zip(*map(multiply_adds, forward), strict=True))
    head = sum(multiply_adds(node)[0] for node in logits)
    return StepCost(*(each / multiply_adds_per_s for each in (max(per_token, 1), per_position, head)))


def _lower(args: LlmArgs, context: int, limit: int, cause: str) -> int:
    """A request that could never run must be refused at the door, so the advertised limit comes down."""
    if context <= limit:
        return context
    if args.max_seq_len is not None:
        raise ConfigError(f"max_seq_len is {args.max_seq_len}, but {cause} allows only {limit} tokens.")
    logger.warning(
        "max_seq_len is lowered from %d to %d tokens, which is all that %s allows", context, limit, cause
    )
    return limit
