"""The arithmetic of reports, on scripted timings."""

import pytest

from tailrace.backends.interface import Limits, OpProfile, Work
from tailrace.bench import report
from tailrace.bench.load import Reply, Result
from tailrace.bench.profile import median_ops, op_record
from tailrace.bench.report import utilization

RESULTS = [
    Result(
        0, 10, 14, Reply(input_tokens=100, output_tokens=4, cached_tokens=32, arrivals=[11, 11.5, 12, 14])
    ),
    Result(1, 11, 13, Reply(input_tokens=50, output_tokens=3, cached_tokens=0, arrivals=[12.5, 13])),
    Result(2, 12, 13, Reply(input_tokens=30, output_tokens=1, cached_tokens=0, arrivals=[13])),
    Result(3, 12, 15, error="HTTP 500"),
]


def test_counts_and_rates():
    sections = report.summarize(RESULTS, streaming=False)
    assert sections.keys() == {"request_info", "performance", "errors"}
    assert sections["errors"] == {"HTTP 500": 1}
    assert sections["request_info"] == pytest.approx(
        {
            "num_requests": 3,
            "num_failed_requests": 1,
            "avg_num_concurrent_requests": 7 / 5,
            "avg_input_length": 60,
            "avg_output_length": 8 / 3,
            "total_input_tokens": 180,
            "total_output_tokens": 8,
            "total_cached_tokens": 32,
        }
    )
    assert sections["performance"].pop("request_latency_percentiles_ms")["p50"] == 2000
    assert sections["performance"] == pytest.approx(
        {
            "total_latency_ms": 5000,
            "avg_request_latency_ms": 7000 / 3,
            "request_throughput_req_s": 3 / 5,
            "system_output_throughput_tok_s": 8 / 5,
            "system_total_throughput_tok_s": 188 / 5,
            "output_throughput_per_user_tok_s": (1 + 1.5 + 1) / 3,
            "output_throughput_per_gpu_tok_s": 8 / 5,
        }
    )
    assert report.issue_rate(RESULTS) == 1.5


def test_token_times_leave_out_the_request_of_one_token():
    metrics = report.summarize(RESULTS, streaming=True)["streaming_metrics"]
    assert metrics["avg_ttft_ms"] == pytest.approx(3500 / 3)
    assert (metrics["avg_tpot_ms"], metrics["token_output_speed_tok_s"]) == (625, 2.5)
    gaps = metrics["itl_percentiles"]
    assert (gaps["p50"], gaps["p99"], gaps["average"]) == (500, 2000, 875)


def test_percentiles():
    assert report.percentiles(reversed(range(200))) == {
        "p50": 100,
        "p90": 180,
        "p95": 190,
        "p99": 198,
        "minimum": 0,
        "maximum": 199,
        "average": 99.5,
    }
    assert report.percentiles([]) is None


def test_a_request_record_is_in_nanoseconds():
    record = report.request_record(RESULTS[1], origin=10, streaming=True)
    times = ("start_timestamp", "first_token_timestamp", "end_timestamp", "intertoken_latency")
    assert [record[name] / 1e9 for name in times] == [1, 2.5, 3, 0.25]


def test_shares_of_the_limits():
    figures = utilization(Work(30e9, 100e9, 400e9), 4, Limits(10e9, 100e9, 400e9))
    names = ("gb_per_s", "gop_per_s", "bandwidth_share", "arithmetic_share")
    assert [figures[name] for name in names] == [7.5, 125, 0.75, 0.5]


def test_a_profile_takes_each_ops_median():
    work = Work(4e9, 2e9, 6e9)
    runs = [[OpProfile("a", 1, a), OpProfile("b", 3, b, work)] for a, b in ((1, 2), (9, 2), (0.5, 3))]
    slowest, other = median_ops(runs)
    assert other == OpProfile("a", 1, 1)
    record = op_record(slowest, total_seconds=4)
    assert [record[name] for name in ("calls", "share", "gb_per_s", "gop_per_s")] == pytest.approx(
        [3, 0.5, 2, 4]
    )
