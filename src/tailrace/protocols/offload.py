"""Keeps big or slow work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

# Up to this size, work takes a few milliseconds at most.
INLINE_BYTES = 4096

# Not the loop's own pool, where /metrics and the shutdown would queue behind big prompts.
big_work = ThreadPoolExecutor(4, "tailrace-text")
# Apart, so that slow grammars hold up neither plain prompts nor the streams under way.
grammar_work = ThreadPoolExecutor(4, "tailrace-grammar")
# Likewise. Its threads mostly wait, for a download or for their turn to decode.
image_work = ThreadPoolExecutor(8, "tailrace-image-requests")

Result = TypeVar("Result")


def pool_for(size: int) -> Executor | None:
    return big_work if size > INLINE_BYTES else None


async def run_on(pool: Executor | None, work: Callable[[], Result]) -> Result:
    return work() if pool is None else await asyncio.get_running_loop().run_in_executor(pool, work)
