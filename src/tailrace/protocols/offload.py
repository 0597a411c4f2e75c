"""Keeps big or slow work off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from tailrace.errors import OverloadedError
from tailrace.memory import Reservation, budget
from tailrace.text.tokenizer import MOST_TOKENIZED_BYTES, TOKENIZER_BYTES_PER_BYTE

# Up to this size, work takes a few milliseconds at most.
INLINE_BYTES = 4096

# Not the loop's own pool, where /metrics and the shutdown would queue behind big prompts.
big_work = ThreadPoolExecutor(4, "tailrace-text")
# Apart, so that slow grammars hold up neither plain prompts nor the streams under way.
grammar_work = ThreadPoolExecutor(4, "tailrace-grammar")
# Likewise. Its threads mostly wait, for a download or for their turn to decode.
image_work = ThreadPoolExecutor(8, "tailrace-image-requests")

# Parsing a text and rendering a template copy it several times, at up to 4 bytes for each character.
COPIES_OF_JSON, COPIES_OF_TENSORS = 16, 6

_working: list[Reservation] = []
# Held by large requests that were decoded on `big_work` and passed to another pool.
_handed_over: list[Reservation] = []
_work_has_ended = threading.Condition()

Decoded = TypeVar("Decoded")
Result = TypeVar("Result")


def pool_for(size: int) -> Executor | None:
    return big_work if size > INLINE_BYTES else None


async def run_on(pool: Executor | None, work: Callable[[], Result]) -> Result:
    return work() if pool is None else await asyncio.get_running_loop().run_in_executor(pool, work)


def bytes_to_prepare(request_bytes: int, copies: int = COPIES_OF_JSON) -> int:
    return copies * request_bytes + TOKENIZER_BYTES_PER_BYTE * min(request_bytes, MOST_TOKENIZED_BYTES)


async def prepare_on(
    pool: Executor | None, work: Callable[[], Result], request_bytes: int, copies: int = COPIES_OF_JSON
) -> Result:
    """As `run_on`, for work that parses or tokenizes a request. It reserves its memory once it begins."""
    size = bytes_to_prepare(request_bytes, copies)
    if pool is None:
        with budget.reserve(size):
            return work()
    return await run_on(pool, partial(_take_turn, work, size, request_bytes))


async def decode_and_prepare(
    decode: Callable[[], Decoded],
    slow_pool_for: Callable[[Decoded], Executor | None],
    prepare: Callable[[Decoded], Result],
    request_bytes: int,
    copies: int = COPIES_OF_JSON,
) -> Result:
    """Decodes a request where its size allows, and prepares it there too unless it needs a slow pool."""
    pool = pool_for(request_bytes)

    def begin() -> Result | Future[Result]:
        request = decode()
        slow_pool = slow_pool_for(request)
        if slow_pool is None or slow_pool is pool:
            return prepare(request)
        # The decoded request keeps a part of the present reservation while it waits for a thread.
        kept = budget.reserve()
        kept.resize(copies // 2 * request_bytes, force=True)
        if pool is not None:
            with _work_has_ended:
                _handed_over.append(kept)
        rest = bytes_to_prepare(request_bytes, copies) - kept.size
        work = partial(prepare, request)
        future = slow_pool.submit(_take_turn, work, rest, request_bytes, is_handed_over=True)
        future.add_done_callback(lambda _: _release(kept, _handed_over))
        return future

    result = await prepare_on(pool, begin, request_bytes, copies)
    return await asyncio.wrap_future(result) if isinstance(result, Future) else result


def _take_turn(
    work: Callable[[], Result], size: int, request_bytes: int, *, is_handed_over: bool = False
) -> Result:
    """Memory that other such work holds comes back soon, so it is waited for.

    Requests that were handed over never wait for each other's memory, since that could deadlock.
    """
    with _work_has_ended:
        while True:
            try:
                _working.append(reservation := budget.reserve(size))
                break
            except OverloadedError:
                budget.check_possible(size + 2 * request_bytes)  # Its own body stays reserved.
                if not _working and (is_handed_over or not _handed_over):
                    raise
                _work_has_ended.wait()
    try:
        return work()
    finally:
        _release(reservation, _working)


def _release(reservation: Reservation, holders: list[Reservation]) -> None:
    with _work_has_ended:
        reservation.release()
        if reservation in holders:
            holders.remove(reservation)
        _work_has_ended.notify_all()
