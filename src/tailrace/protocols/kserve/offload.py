"""Keeps big or slow work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

# Up to this size, work takes a few milliseconds at most.
INLINE_BYTES = 4096

_big_work = ThreadPoolExecutor(4, "tailrace-tensors")
# Apart, so that slow grammars do not hold up plain prompts.
grammar_work = ThreadPoolExecutor(4, "tailrace-kserve-grammar")

Result = TypeVar("Result")


def pool_for(size: int) -> Executor | None:
    return _big_work if size > INLINE_BYTES else None


async def run_on(pool: Executor | None, work: Callable[[], Result]) -> Result:
    return work() if pool is None else await asyncio.get_running_loop().run_in_executor(pool, work)
