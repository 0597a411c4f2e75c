"""How near a piece of work came to this machine's limits."""

from typing import Any

import msgspec

from tailrace.backends.interface import Limits, Work


def utilization(work: Work, seconds: float, limits: Limits) -> dict[str, Any]:
    """A share is the least time that the work could take, over the time that it took."""
    arithmetic_seconds = work.float_ops / limits.float_ops_per_s + work.int8_ops / limits.int8_ops_per_s
    return {
        "seconds": seconds,
        **msgspec.structs.asdict(work),
        "gb_per_s": work.bytes_read / seconds / 1e9,
        "gop_per_s": (work.float_ops + work.int8_ops) / seconds / 1e9,
        "bandwidth_share": work.bytes_read / limits.read_bytes_per_s / seconds,
        "arithmetic_share": arithmetic_seconds / seconds,
        "limits": msgspec.structs.asdict(limits),
    }
