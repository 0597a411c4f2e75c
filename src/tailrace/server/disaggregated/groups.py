"""The front's view of its workers: which are up, how busy they are, and which to use next."""

import asyncio
import logging
from dataclasses import dataclass

import aiohttp
import msgspec

from tailrace.server.disaggregated.calls import CONNECT_SECONDS, cause_of, refusal_in
from tailrace.server.disaggregated.options import GroupPlan
from tailrace.server.disaggregated.wire import STATUS_PATH, PeerKey, WorkerStatus

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5

_PATIENCE = aiohttp.ClientTimeout(total=CONNECT_SECONDS)


@dataclass(eq=False)
class Worker:
    address: str
    status: WorkerStatus | None = None
    """The last that it gave."""
    fault: str | None = "it has not answered yet"
    """None while it is up."""
    is_refusing: bool = False
    """It answers, but is no peer of ours, so waiting will not help."""
    load: int = 0
    """Its sequences when it was last asked, and the requests that it has been given since."""

    async def watch(self, session: aiohttp.ClientSession, key: PeerKey) -> None:
        while True:
            try:
                await self._ask(session, key)
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                self.note(cause_of(error))
            await asyncio.sleep(POLL_SECONDS)

    def note(self, fault: str | None) -> None:
        if fault and not self.fault:
            logger.warning("The worker %s is down: %.500a", self.address, fault)
        elif self.fault and not fault:
            logger.info("The worker %s is up", self.address)
        self.fault = fault

    async def _ask(self, session: aiohttp.ClientSession, key: PeerKey) -> None:
        url, headers = f"http://{self.address}{STATUS_PATH}", key.headers(STATUS_PATH)
        async with session.get(url, headers=headers, allow_redirects=False, timeout=_PATIENCE) as response:
            self.is_refusing = response.status in (401, 403, 404)
            if response.status in (401, 404):
                return self.note("it was started with neither server_role nor cache_transceiver_config")
            if response.status != 200:
                return self.note(await refusal_in(response))
            self.status = msgspec.json.decode(await response.read(), type=WorkerStatus)
        self.load = self.status.open_sequences
        self.note(None)


class Group:
    def __init__(self, plan: GroupPlan) -> None:
        self.plan = plan
        self.workers = [Worker(address) for address in plan.addresses]
        self._turn = 0

    @property
    def up(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.fault is None]

    def choose(self) -> list[Worker]:
        """All that are up, in the order in which to try them for one request."""
        if not (up := self.up):
            return []
        first = self._turn % len(up)
        self._turn += 1
        order = up[first:] + up[:first]
        if self.plan.router == "load_balancing":
            order.sort(key=lambda worker: worker.load)
        order[0].load += 1
        return order
