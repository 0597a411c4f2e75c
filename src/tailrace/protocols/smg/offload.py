"""Threads for the work that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

big_work = ThreadPoolExecutor(4, "tailrace-smg")
# Apart, so that slow grammars hold up neither plain prompts nor the streams under way.
grammar_work = ThreadPoolExecutor(4, "tailrace-smg-grammar")

Result = TypeVar("Result")


async def run(work: Callable[[], Result], pool: Executor | None) -> Result:
    return work() if pool is None else await asyncio.get_running_loop().run_in_executor(pool, work)
