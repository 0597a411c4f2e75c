"""A stress run: its stages in order, each under a deadline, then its reports and exit code."""

import asyncio
import itertools
import logging
import shutil
import signal
import tempfile
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
import uvloop
from rich.console import RenderableType
from rich.text import Text

from tailrace.bench.errors import RefusedError, RequestFailedError, StageError
from tailrace.bench.options import Round, Stress
from tailrace.bench.output_files import check_outputs, write_json, write_text
from tailrace.bench.run import INTERRUPTED
from tailrace.bench.stress import checks, deployment, page
from tailrace.bench.stress.checks import Check, Outcome
from tailrace.bench.stress.deployment import Child, at_url, find_tool
from tailrace.bench.stress.http_client import HttpClient
from tailrace.bench.stress.own_load import Figures, Generate, OwnLoad, knee_of, overload
from tailrace.bench.stress.tools import AiperfLoad, Score, scores_of
from tailrace.bench.stress.watch import POLL_SECONDS, HealthError, Probes, Reading, Watch
from tailrace.bench.tables import facts, printable, progress, show, table
from tailrace.errors import ConfigError
from tailrace.version import __version__

if TYPE_CHECKING:
    from tailrace.bench.stress.grpc_client import GrpcClient


logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# An engine's counts are a step old, so they may lag behind the last request's end.
_IDLE_READINGS = 6
_UNKNOWN_CONTEXT = 2048


class Tools(NamedTuple):
    """The paths of the outside programs. Each is None unless the options call for it."""

    aiperf: str | None
    lm_eval: str | None
    tokenizer: Path | None


class Stages:
    def __init__(self, options: Stress, tools: Tools, outcome: Outcome, folder: Path) -> None:
        self._options, self._tools, self._outcome, self._folder = options, tools, outcome, folder
        self._stage = ""
        self._server: Child | None = None
        self._watch: Watch | None = None
        self._probes: Probes | None = None

    async def run(self) -> None:
        """Fills in the outcome, even if it is cancelled."""
        found = self._outcome.checks
        try:
            async with AsyncExitStack() as self._cleanup:
                await self._run_all()
            found["stages"] = Check("passed", "All ended in time.")
        except StageError as error:
            found["stages"] = Check("failed", f"'{self._stage}' failed. {error}")
            if isinstance(error, HealthError):
                found["health"] = Check("failed", str(error))
        except asyncio.CancelledError:
            found["stages"] = Check("failed", f"'{self._stage}' was interrupted.")
            raise
        finally:
            self._judge_what_was_seen()

    async def _run_all(self) -> None:
        options, outcome = self._options, self._outcome
        client, watch = await self._within("start", self._start())
        load = await self._open_load(client)
        scores = await self._score("lm-eval before", client)
        for level in options.sweep():
            outcome.sweep.append(await self._under_load(load, level))
            self._require_answers(outcome.sweep[-1])
        outcome.knee = knee_of(outcome.sweep).concurrency
        began = watch.seconds
        outcome.soak = await self._under_load(load, Round("soak", outcome.knee, seconds=options.duration))
        self._require_answers(outcome.soak)
        await self._within("settle", self._settle(watch, began, watch.seconds))
        if options.overload_duration:
            await self._within("overload", self._overload(client, watch), options.overload_duration)
        else:
            outcome.checks["overload"] = Check("not checked", "--overload_duration is 0.")
        if scores is None:
            outcome.checks["accuracy"] = Check("not checked", "No --lm_eval_task was given.")
        else:
            outcome.checks["accuracy"] = checks.of_accuracy(
                scores, await self._score("lm-eval after", client) or {}
            )
        if self._server:
            await self._within("stop", deployment.stop(self._server))

    async def _within(self, stage: str, work: Awaitable[Value], more_seconds: float = 0) -> Value:
        self._stage, seconds = stage, self._options.stage_timeout + more_seconds
        logger.info("Stage: %s", stage)
        try:
            return await asyncio.wait_for(work, seconds)
        except TimeoutError:
            raise StageError(f"It was not done in {seconds:g} s (--stage_timeout).") from None

    async def _start(self) -> tuple[HttpClient, Watch]:
        options = self._options
        if options.url is None:
            self._server = self._cleanup.enter_context(deployment.launched(options, self._folder))
            client = HttpClient(await deployment.once_serving(self._server, options))
        else:
            client = HttpClient(deployment.at_url(options, options.url))
        self._cleanup.push_async_callback(client.close)
        if self._server:
            await _once_ready(self._server, client)
            client.deployment = client.deployment._replace(model=(await _first_model(client))["id"])
        self._watch = watch = Watch(client, options.health_timeout)
        await watch.poll_health()
        is_ours = not options.no_server_metrics and (await watch.read()).blocks_in_use is not None
        if not options.no_probes:
            self._probes = Probes(client, has_salts=is_ours)
            await self._probes.learn()
        return client, watch

    async def _open_load(self, client: HttpClient) -> OwnLoad | AiperfLoad:
        if self._tools.aiperf and self._tools.tokenizer:
            return AiperfLoad(
                self._tools.aiperf, self._options, client.deployment, self._tools.tokenizer, self._folder
            )
        protocols: dict[str, Generate] = {"http": client.generate}
        if other := self._open_grpc(client):
            protocols |= {"kserve": other.kserve, "smg": other.smg}
        return OwnLoad(self._options.mix, protocols)

    def _open_grpc(self, client: HttpClient) -> "GrpcClient | None":
        if not (address := client.deployment.grpc_address):
            return None
        from tailrace.bench.stress.grpc_client import GrpcClient

        self._cleanup.push_async_callback((opened := GrpcClient(client.deployment, address)).close)
        return opened

    async def _overload(self, client: HttpClient, watch: Watch) -> None:
        outcome, first = self._outcome, len(watch.readings)
        context = (await _first_model(client)).get("max_model_len") or _UNKNOWN_CONTEXT
        await watch.read()
        work = overload(client, self._open_grpc(client), context, self._options.overload_duration)
        outcome.overload = await self._watched(work)
        idle = await _once_idle(watch)
        if self._probes:
            await self._probes.ask_all()
        await watch.read()
        outcome.checks["overload"] = checks.of_overload(outcome.overload, watch.readings[first:])
        if outcome.checks["kv_blocks"].result == "passed":
            outcome.checks["kv_blocks"] = checks.of_blocks(watch.readings[0], idle)

    async def _score(self, stage: str, client: HttpClient) -> dict[str, Score] | None:
        if not (self._tools.lm_eval and self._tools.tokenizer):
            return None
        folder = self._folder / stage.replace(" ", "_")
        work = scores_of(self._tools.lm_eval, self._options, client.deployment, self._tools.tokenizer, folder)
        return await self._within(stage, self._watched(work))

    async def _under_load(self, load: OwnLoad | AiperfLoad, round: Round) -> Figures:
        work = self._watched(_with_progress(load, round))
        figures = await self._within(round.name, work, round.seconds or 0)
        counts = figures.answered, sum(figures.errors.values())
        logger.info("%.1f tokens/s, %d answered, %d errors", figures.tokens_per_second, *counts)
        return figures

    async def _watched(self, work: Coroutine[Any, Any, Value]) -> Value:
        """A failed poll ends the work."""
        assert self._watch is not None
        polls: list[Callable[[], Awaitable[object]]] = [self._watch.poll_health]
        polls += [self._watch.read] * (not self._options.no_server_metrics)
        try:
            async with asyncio.TaskGroup() as tasks:
                beside = [tasks.create_task(_repeat(poll)) for poll in polls]
                beside += [tasks.create_task(self._probes.keep_asking())] if self._probes else []
                value = await work
                for task in beside:
                    task.cancel()
        except ExceptionGroup as errors:
            if not isinstance(first := errors.exceptions[0], HealthError):
                await self._watch.poll_health()  # A server's death may have reached another task first.
            raise first from None
        return value

    def _require_answers(self, figures: Figures) -> None:
        if not figures.answered:
            raise StageError(f"No request was answered. {next(iter(figures.errors), '')}")

    async def _settle(self, watch: Watch, soak_began: float, soak_ended: float) -> None:
        found = self._outcome.checks
        await watch.poll_health()
        if self._probes:
            await self._probes.ask_all()
        if self._options.no_server_metrics:
            found["memory"] = found["kv_blocks"] = Check("not checked", "--no_server_metrics was given.")
            return
        soak = [each for each in watch.readings if soak_began <= each.seconds <= soak_ended]
        found["memory"] = checks.of_memory(soak, self._options.max_memory_growth)
        found["kv_blocks"] = checks.of_blocks(watch.readings[0], await _once_idle(watch))

    def _judge_what_was_seen(self) -> None:
        outcome, found = self._outcome, self._outcome.checks
        if self._watch is None:
            return
        outcome.readings = self._watch.readings
        found["errors"] = checks.of_errors(
            outcome.rounds, outcome.readings, is_whole=outcome.soak is not None
        )
        if found["health"].result != "failed":
            found["health"] = checks.of_health(self._watch.health_seconds)
        if self._options.no_probes:
            found["probes"] = Check("not checked", "--no_probes was given.")
        elif self._probes:
            found["probes"] = checks.of_probes(self._probes)


async def _once_idle(watch: Watch) -> Reading:
    idle_readings = 0
    while True:
        reading = await watch.read()
        idle_readings = 0 if reading.open_requests else idle_readings + 1
        if idle_readings >= (_IDLE_READINGS if reading.blocks_in_use else 1):
            return reading
        await asyncio.sleep(POLL_SECONDS)


async def _once_ready(server: Child, client: HttpClient) -> None:
    """The first model to be served may not be the only one."""
    while server.process.poll() is None:
        with suppress(RequestFailedError, RefusedError):
            await client.fetch("/health")
            return
        await asyncio.sleep(POLL_SECONDS)
    raise StageError(f"The server did not start: {server.complaint()}")


async def _first_model(client: HttpClient) -> Any:
    try:
        return msgspec.json.decode(await client.fetch("/v1/models"))["data"][0]
    except (RequestFailedError, RefusedError) as error:
        raise StageError(f"The server does not list its models. {error}") from None


async def _with_progress(load: OwnLoad | AiperfLoad, round: Round) -> Figures:
    if isinstance(load, OwnLoad) and round.requests:
        with progress("Requests", round.requests) as advance:
            return await load.run(round, advance)
    seconds = None if round.seconds is None else int(round.seconds)
    with progress("Seconds", seconds) as advance:
        clock = asyncio.create_task(_tick(advance, seconds))
        try:
            return await load.run(round, lambda: None)
        finally:
            clock.cancel()


async def _tick(advance: Callable[[], None], seconds: int | None) -> None:
    for _ in itertools.count() if seconds is None else range(seconds):
        await asyncio.sleep(1)
        advance()


async def _repeat(poll: Callable[[], Awaitable[object]]) -> None:
    while True:
        await poll()
        await asyncio.sleep(POLL_SECONDS)


def run_stress(options: Stress) -> int:
    check_outputs({"--report_json": options.report_json, "--report_html": options.report_html})
    if options.url is not None:
        at_url(options, options.url)
    tools, folder = _find_tools(options), Path(tempfile.mkdtemp(prefix="tailrace-stress-"))
    outcome = Outcome(version=__version__, model=printable(options.model), load=options.load, mix=options.mix)
    try:
        uvloop.run(_until_sigterm(Stages(options, tools, outcome, folder)))
        outcome.passed = all(check.result != "failed" for check in outcome.checks.values())
        code = int(not outcome.passed)
    except KeyboardInterrupt:
        code = INTERRUPTED
    except asyncio.CancelledError:
        code = 128 + signal.SIGTERM
    if code == 1 and any(folder.iterdir()):
        logger.warning("The logs are in %s", folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    try:
        if options.report_json:
            write_json(options.report_json, outcome)
        if options.report_html:
            write_text(options.report_html, page.render(outcome))
    finally:
        rounds: list[RenderableType] = [
            table(page.ROUND_HEADERS, page.round_rows(outcome)),
            Text(page.TIMES_NOTE),
        ]
        checks = facts((name, f"{each.result}: {each.detail}") for name, each in outcome.checks.items())
        show([*(rounds if outcome.rounds else []), checks, Text(page.verdict(outcome), "bold")])
    return code


async def _until_sigterm(stages: Stages) -> None:
    run = asyncio.create_task(stages.run())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, run.cancel)
    await run


def _find_tools(options: Stress) -> Tools:
    aiperf = find_tool("aiperf", options.aiperf) if options.load == "aiperf" else None
    lm_eval = find_tool("lm_eval", options.lm_eval) if options.lm_eval_task else None
    if not (aiperf or lm_eval):
        return Tools(None, None, None)
    from tailrace.checkpoint import resolve_tokenizer

    if not isinstance(folder := resolve_tokenizer(options.tokenizer or options.model), Path):
        raise ConfigError(
            "aiperf and lm-eval cannot read a GGUF file's tokenizer. Name one with --tokenizer."
        )
    return Tools(aiperf, lm_eval, folder.absolute())
