"""Few writes are under way at once, and no stream can keep the others from theirs."""

import asyncio

import pytest

from tailrace.protocols import grpc as grpc_turns
from tailrace.protocols.grpc import WRITES_AT_ONCE, WriteTurns


@pytest.fixture
def stopped_clock(monkeypatch):
    monkeypatch.setattr(grpc_turns, "LONGEST_TURN_SECONDS", 1000)
    monkeypatch.setattr(grpc_turns, "NEXT_CALL_SECONDS", 1000)


def given(asked):
    return [index for index, turn in enumerate(asked) if turn.done() and not turn.cancelled()]


@pytest.mark.parametrize(("is_call_arriving", "places"), [(False, WRITES_AT_ONCE), (True, 1)])
def test_turns_go_in_order_past_those_who_left(stopped_clock, is_call_arriving, places):
    async def check():
        turns = WriteTurns()
        if is_call_arriving:
            turns.make_way()
        asked = [turns.ask() for _ in range(100)]
        assert given(asked) == [*range(places)]
        asked[places].cancel()
        turns.end(asked[0])
        assert given(asked) == [*range(places), places + 1]

    asyncio.run(check())


def test_a_turn_that_is_never_ended_runs_out():
    async def check():
        turns = WriteTurns()
        asked = [turns.ask() for _ in range(5 * WRITES_AT_ONCE)]
        await asyncio.wait(asked, timeout=30)
        assert len(given(asked)) == len(asked)

    asyncio.run(check())


def test_ending_a_turn_that_ran_out_frees_no_other_place(stopped_clock, monkeypatch):
    async def check():
        turns = WriteTurns()
        with monkeypatch.context() as patch:
            patch.setattr(grpc_turns, "LONGEST_TURN_SECONDS", 0)
            late = turns.ask()
        asked = [turns.ask() for _ in range(100)]
        turns.end(late)
        assert given(asked) == [*range(WRITES_AT_ONCE)]

    asyncio.run(check())
