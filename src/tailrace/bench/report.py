"""From timed requests to the figures of a report, under trtllm-bench's keys."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.bench.load import Reply, Result

if TYPE_CHECKING:
    from tailrace.backends.interface import Limits, Work

Section = dict[str, Any]


class Timing(msgspec.Struct, frozen=True):
    """A request that succeeded, in seconds."""

    reply: Reply
    latency: float
    first_token: float

    @classmethod
    def of(cls, result: Result, reply: Reply) -> "Timing":
        first = reply.arrivals[0] if reply.arrivals else result.end
        return cls(reply, result.end - result.start, first - result.start)

    @property
    def per_output_token(self) -> float | None:
        """None unless some of the output came after its first token."""
        later_tokens, seconds = self.reply.output_tokens - 1, self.latency - self.first_token
        return seconds / later_tokens if later_tokens > 0 and seconds > 0 else None


def percentiles(values: Iterable[float]) -> dict[str, float] | None:
    """Each is one of the values, picked as trtllm-bench picks it. None if there are none."""
    if not (ordered := sorted(values)):
        return None
    return {
        **{f"p{rank}": ordered[len(ordered) * rank // 100] for rank in (50, 90, 95, 99)},
        "minimum": ordered[0],
        "maximum": ordered[-1],
        "average": statistics.fmean(ordered),
    }


def summarize(results: Sequence[Result], *, streaming: bool) -> dict[str, Section]:
    """Failed requests lengthen the run, and count in no other figure. `results` is not empty."""
    timings = [Timing.of(result, result.reply) for result in results if result.reply is not None]
    seconds = max(result.end for result in results) - min(result.start for result in results)
    replies = [timing.reply for timing in timings]
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    sections: dict[str, Section] = {
        "request_info": {
            "num_requests": len(timings),
            "num_failed_requests": len(results) - len(timings),
            "avg_num_concurrent_requests": sum(timing.latency for timing in timings) / seconds,
            "avg_input_length": _mean(reply.input_tokens for reply in replies),
            "avg_output_length": _mean(reply.output_tokens for reply in replies),
            "total_input_tokens": sum(reply.input_tokens for reply in replies),
            "total_output_tokens": sum(reply.output_tokens for reply in replies),
            "total_cached_tokens": sum(cached) if cached else None,
        },
        "errors": dict(Counter(result.error for result in results if result.error is not None).most_common()),
    }
    if timings:
        sections["performance"] = _performance(timings, seconds)
        if streaming:
            sections["streaming_metrics"] = _streaming_metrics(timings)
    return sections


def issue_rate(results: Sequence[Result]) -> float | None:
    """Requests started per second."""
    starts = [result.start for result in results]
    return (len(starts) - 1) / span if (span := max(starts) - min(starts)) else None


def dataset_lengths(lengths: Sequence[tuple[int, int]]) -> Section:
    """From each row's input and output length."""
    if not lengths:
        return {}
    inputs, outputs = zip(*lengths, strict=True)
    section: Section = {}
    for name, values in ("isl", inputs), ("osl", outputs), ("seq_len", [sum(each) for each in lengths]):
        section[f"{name}_stats"] = percentiles(values)
        long_name = "sequence_length" if name == "seq_len" else name
        section |= {f"max_{long_name}": max(values), f"avg_{long_name}": sum(values) // len(values)}
    return section


def request_record(result: Result, origin: float, *, streaming: bool) -> Section:
    """An entry of `--request_json`. Times are in nanoseconds, and timestamps count from `origin`."""
    record: Section = {
        "id": result.index,
        "error": result.error,
        "start_timestamp": _nanoseconds(result.start - origin),
        "end_timestamp": _nanoseconds(result.end - origin),
        "end_to_end_latency": _nanoseconds(result.end - result.start),
    }
    if (reply := result.reply) is None:
        return record
    if streaming:
        timing = Timing.of(result, reply)
        record |= {
            "first_token_timestamp": _nanoseconds(result.start + timing.first_token - origin),
            "time_to_first_token": _nanoseconds(timing.first_token),
            "generation_time": _nanoseconds(timing.latency - timing.first_token),
            "intertoken_latency": _nanoseconds(timing.per_output_token),
        }
    return record | {
        "num_input_tokens": reply.input_tokens,
        "cached_tokens": reply.cached_tokens,
        "output_tokens": reply.output_tokens,
        "output": reply.text,
    }


def _performance(timings: Sequence[Timing], seconds: float) -> Section:
    inputs = sum(timing.reply.input_tokens for timing in timings)
    outputs = sum(timing.reply.output_tokens for timing in timings)
    latencies = [1000 * timing.latency for timing in timings]
    return {
        "total_latency_ms": 1000 * seconds,
        "avg_request_latency_ms": _mean(latencies),
        "request_throughput_req_s": len(timings) / seconds,
        "system_output_throughput_tok_s": outputs / seconds,
        "system_total_throughput_tok_s": (inputs + outputs) / seconds,
        "output_throughput_per_user_tok_s": _mean(
            each.reply.output_tokens / each.latency for each in timings
        ),
        "output_throughput_per_gpu_tok_s": outputs / seconds,
        "request_latency_percentiles_ms": percentiles(latencies),
    }


def _streaming_metrics(timings: Sequence[Timing]) -> Section:
    first_tokens = [1000 * timing.first_token for timing in timings]
    per_token = [1000 * seconds for timing in timings if (seconds := timing.per_output_token) is not None]
    speeds = [1000 / milliseconds for milliseconds in per_token]
    pairs = (pair for timing in timings for pair in itertools.pairwise(timing.reply.arrivals))
    return {
        "token_output_speed_tok_s": _mean(speeds),
        "avg_ttft_ms": _mean(first_tokens),
        "avg_tpot_ms": _mean(per_token),
        "ttft_percentiles": percentiles(first_tokens),
        "tpot_percentiles": percentiles(per_token),
        "gen_tps_percentiles": percentiles(speeds),
        "itl_percentiles": percentiles(1000 * (later - earlier) for earlier, later in pairs),
    }


def _mean(values: Iterable[float]) -> float | None:
    numbers = list(values)
    return statistics.fmean(numbers) if numbers else None


def _nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e9)


def utilization(work: "Work", seconds: float, limits: "Limits") -> dict[str, Any]:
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
