"""The load generator, on a scripted clock."""

import asyncio
import itertools
import statistics
from types import SimpleNamespace

import pytest

from tailrace.bench.errors import RequestFailedError
from tailrace.bench.load import Reply, arrival_times, generate_load
from tailrace.bench.options import Load


@pytest.fixture
def run(monkeypatch):
    """On a loop whose clock jumps to the next timer."""
    loop, clock = asyncio.SelectorEventLoop(), SimpleNamespace(now=0.0)

    def skip(timeout):
        clock.now += timeout
        return []

    loop.time = lambda: clock.now
    loop._selector.select = skip
    monkeypatch.setattr("tailrace.bench.load.time", SimpleNamespace(perf_counter=loop.time))

    def run(requests, **load):
        results = []
        loop.run_until_complete(generate_load(requests, Load(**load), results.append))
        return sorted(results, key=lambda result: result.index)

    yield run
    loop.close()


def taking(seconds, error=None):
    async def send():
        await asyncio.sleep(seconds)
        if error:
            raise RequestFailedError(error)
        return Reply(input_tokens=1, output_tokens=1)

    return send


def test_by_default_all_start_at_once(run):
    assert [(each.start, each.end) for each in run([taking(2), taking(1)])] == [(0, 2), (0, 1)]


def test_a_request_takes_the_place_of_one_that_ended_or_failed(run):
    results = run([taking(5), taking(1, "no"), taking(1), taking(9), taking(1)], concurrency=2)
    assert [result.start for result in results] == [0, 0, 1, 2, 5]
    assert [result.error for result in results] == [None, "no", None, None, None]


def test_a_slow_server_does_not_slow_the_arrivals(run):
    due = list(itertools.islice(arrival_times(Load(request_rate=4, seed=1)), 20))
    assert [each.start for each in run([taking(100)] * 20, request_rate=4, seed=1)] == pytest.approx(due)


def test_arrivals_are_poisson_and_follow_the_seed():
    first, other = (list(itertools.islice(arrival_times(Load(request_rate=4, seed=s)), 9999)) for s in (1, 2))
    gaps = [later - earlier for earlier, later in itertools.pairwise(first)]
    assert (statistics.fmean(gaps), statistics.stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)
    assert first != other


def test_a_duration_ends_an_endless_load_and_lets_open_requests_finish(run):
    assert [each.end for each in run(itertools.repeat(taking(2)), concurrency=1, duration=5)] == [2, 4, 6]


def test_a_duration_ends_the_arrivals(run):
    due = itertools.takewhile(lambda moment: moment < 5, arrival_times(Load(request_rate=3)))
    assert len(run(itertools.repeat(taking(2)), request_rate=3, duration=5)) == len(list(due))
