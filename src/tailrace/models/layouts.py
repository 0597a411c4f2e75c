"""Reasons to decline a split over several devices, which hold for every route."""

from tailrace.checkpoint import ModelConfig
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.layers.shard import Shard
from tailrace.models.checks import EXPERT_COUNT_KEYS
from tailrace.models.registry import NoTarget


def require_layout(target: type, config: ModelConfig, args: LlmArgs) -> None:
    """A target's `split_by` names the ways that it can be split. Sizes that the config leaves to the
    family's defaults are checked as the layers are built."""
    for way, size in args.parallel_sizes.items():
        if size > 1 and way not in getattr(target, "split_by", ()):
            raise NoTarget(f"The native target {target.__name__} cannot take {way}_parallel_size {size}.")

    def count(key: str) -> int | None:
        value: int | None = config.value(key, int | None, None)
        return value

    shard = Shard(0, *args.parallel_sizes.values())
    try:
        if (heads := count("num_attention_heads")) and (kv_heads := count("num_key_value_heads")):
            shard.heads(heads, kv_heads)
        if layers := count("num_hidden_layers"):
            shard.stages.parts(layers, "layers")
        if experts := next(filter(None, map(count, EXPERT_COUNT_KEYS)), None):
            shard.experts.parts(experts, "experts")
    except ConfigError as error:
        raise NoTarget(str(error)) from None
