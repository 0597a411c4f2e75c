"""The front's view of its workers: which are up, how busy they are, and which to use next."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import PurePath

import aiohttp
import msgspec

from tailrace.errors import ConfigError
from tailrace.server.disaggregated.options import GroupPlan, by_path
from tailrace.server.disaggregated.wire import (
    CONNECT_SECONDS,
    STATUS_PATH,
    ModelStatus,
    PeerKey,
    WorkerStatus,
    cause_of,
    refusal_in,
)
from tailrace.service.identity import differences

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5

_POLL_TIMEOUT = aiohttp.ClientTimeout(total=CONNECT_SECONDS)


@dataclass(eq=False)
class Worker:
    address: str
    status: WorkerStatus | None = None
    """Its latest status."""
    fault: str | None = "it has not answered yet"
    """Why it is down, or None while it is up."""
    is_refusing: bool = False
    """It answers, but rejects our key or is not a worker, so waiting will not help."""
    load: int = 0
    """Its open sequences at the last poll, plus the requests sent to it since."""

    async def watch(self, session: aiohttp.ClientSession, key: PeerKey) -> None:
        while True:
            try:
                await self._poll(session, key)
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                self.set_fault(cause_of(error))
            await asyncio.sleep(POLL_SECONDS)

    def set_fault(self, fault: str | None) -> None:
        if fault and not self.fault:
            logger.warning("The worker %s is down: %.500a", self.address, fault)
        elif self.fault and not fault:
            logger.info("The worker %s is up", self.address)
        self.fault = fault

    async def _poll(self, session: aiohttp.ClientSession, key: PeerKey) -> None:
        url, headers = f"http://{self.address}{STATUS_PATH}", key.headers(STATUS_PATH)
        async with session.get(
            url, headers=headers, allow_redirects=False, timeout=_POLL_TIMEOUT
        ) as response:
            self.is_refusing = response.status in (401, 403, 404)
            if response.status in (401, 404):
                return self.set_fault("it was started with neither server_role nor cache_transceiver_config")
            if response.status != 200:
                return self.set_fault(await refusal_in(response))
            self.status = msgspec.json.decode(await response.read(), type=WorkerStatus)
        self.load = self.status.open_sequences
        self.set_fault(None)


class Group:
    def __init__(self, plan: GroupPlan) -> None:
        self.plan = plan
        self.workers = [Worker(address) for address in plan.addresses]
        self._round_robin = 0

    @property
    def up(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.fault is None]

    def choose(self) -> list[Worker]:
        """The workers that are up, in the order in which to try them for one request."""
        if not (up := self.up):
            return []
        first = self._round_robin % len(up)
        self._round_robin += 1
        order = up[first:] + up[:first]
        if self.plan.router == "load_balancing":
            order.sort(key=lambda worker: worker.load)
        order[0].load += 1
        return order


def check_agreement(context: Group, generation: Group) -> None:
    """Checks the workers' options and KV cache compatibility. Every worker must have reported its status."""
    for group, role in (context, "CONTEXT"), (generation, "GENERATION"):
        for worker in group.workers:
            _check_options(worker, group, role)
    for decoder in generation.workers:
        for model in _models(decoder):
            for prefiller in context.workers:
                theirs = sorted(_models(prefiller), key=lambda each: each.name != model.name)
                if all(each.identity != model.identity for each in theirs):
                    raise ConfigError(
                        f"{decoder.address} could not use the blocks of {prefiller.address} for "
                        f"{model.name!r}: they differ in {differences(model.identity, theirs[0].identity)}."
                    )


def _models(worker: Worker) -> list[ModelStatus]:
    if worker.status is None or not worker.status.models:
        raise ConfigError(f"{worker.address} serves no model with cache_transceiver_config.")
    return worker.status.models


def _check_options(worker: Worker, group: Group, role: str) -> None:
    name, wanted, models = group.plan.name, dict(group.plan.options), _models(worker)
    if worker.status and worker.status.role not in (None, role):
        raise ConfigError(f"{worker.address} is in {name}, but its server_role is {worker.status.role}.")
    if model := wanted.pop("model", None):
        models = [
            each for each in models if model in (each.name, each.options["model"], PurePath(each.name).name)
        ]
        if not models:
            raise ConfigError(f"The file's model is {model!r}, but {worker.address} does not serve it.")
    for each in models:
        has = dict(by_path(each.options))
        for path, value in wanted.items():
            # A group that is off has no fields, and one that is on has no value of its own.
            actual = has.get(path, "on" if any(key.startswith(f"{path}.") for key in has) else None)
            if actual != value:
                raise ConfigError(
                    f"The file has {path} {value!r} for {name}, but {worker.address} was started with "
                    f"{actual!r}. Start the worker with that option, or take it out of the file."
                )
