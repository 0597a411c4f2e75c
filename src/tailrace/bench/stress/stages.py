"""The stages of a run in their order, each under a deadline, and the checks between them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from tailrace.bench.errors import RefusedError, RequestFailedError, StageError
from tailrace.bench.stress import accuracy, deployment
from tailrace.bench.stress.aiperf_load import AiperfLoad
from tailrace.bench.stress.children import Child
from tailrace.bench.stress.figures import Figures, knee_of
from tailrace.bench.stress.http_client import HttpClient
from tailrace.bench.stress.options import Round, Stress
from tailrace.bench.stress.outcome import Outcome
from tailrace.bench.stress.own_load import Generate, OwnLoad
from tailrace.bench.stress.probes import Probes
from tailrace.bench.stress.watch import POLL_SECONDS, HealthError, Reading, Watch, memory_growth
from tailrace.bench.terminal import printable, progress

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_MOST_FAULTS_SHOWN = 3
# An engine's counts are a step old, so they may lag behind the last request's end.
_IDLE_READINGS = 6


class Tools(NamedTuple):
    """Each is None unless the options call for it."""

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
        try:
            async with AsyncExitStack() as self._cleanup:
                await self._run_all()
            self._outcome.judge("stages", [], "All ended in time.")
        except StageError as error:
            self._outcome.judge("stages", [f"'{self._stage}' failed. {error}"], "")
            if isinstance(error, HealthError):
                self._outcome.judge("health", [str(error)], "")
        except asyncio.CancelledError:
            self._outcome.judge("stages", [f"'{self._stage}' was interrupted."], "")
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
        if scores is None:
            outcome.skip("accuracy", "No --lm_eval_task was given.")
        else:
            later = await self._score("lm-eval after", client) or {}
            listed = ", ".join(
                f"{name} {scores[name].value:.4g}, then {each.value:.4g}"
                for name, each in later.items()
                if name in scores
            )
            outcome.judge("accuracy", accuracy.losses(scores, later), f"{listed}.")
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
            await _learn_model_name(client)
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
        if address := client.deployment.grpc_address:
            from tailrace.bench.stress.grpc_client import GrpcClient

            other = GrpcClient(client.deployment, address)
            self._cleanup.push_async_callback(other.close)
            protocols |= {"kserve": other.kserve, "smg": other.smg}
        return OwnLoad(self._options.mix, protocols)

    async def _score(self, stage: str, client: HttpClient) -> dict[str, accuracy.Score] | None:
        if not (self._tools.lm_eval and self._tools.tokenizer):
            return None
        folder = self._folder / stage.replace(" ", "_")
        work = accuracy.scores_of(
            self._tools.lm_eval, self._options, client.deployment, self._tools.tokenizer, folder
        )
        return await self._within(stage, self._watched(work))

    async def _under_load(self, load: OwnLoad | AiperfLoad, round: Round) -> Figures:
        figures = await self._within(
            round.name, self._watched(_with_progress(load, round)), round.seconds or 0
        )
        logger.info(
            "%.1f tokens/s, %d answered, %d errors",
            figures.tokens_per_second,
            figures.answered,
            sum(figures.errors.values()),
        )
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
        outcome = self._outcome
        await watch.poll_health()
        if self._probes:
            await self._probes.ask_all()
        if self._options.no_server_metrics:
            for name in "memory", "kv_blocks":
                outcome.skip(name, "--no_server_metrics was given.")
            return
        self._judge_memory([each for each in watch.readings if soak_began <= each.seconds <= soak_ended])
        before, idle_readings = watch.readings[0].blocks_in_use, 0
        if before is None:
            return outcome.skip("kv_blocks", "The server does not report them as Tailrace does.")
        while (
            leaked := ((last := await watch.read()).blocks_in_use or 0) - before
        ) > 0 or last.open_requests:
            if (idle_readings := 0 if last.open_requests else idle_readings + 1) == _IDLE_READINGS:
                break
            await asyncio.sleep(POLL_SECONDS)
        outcome.judge(
            "kv_blocks", [f"{leaked:.0f} are held, with no request open."] * (leaked > 0), "All came back."
        )

    def _judge_memory(self, soak: list[Reading]) -> None:
        if not any(each.memory_bytes for each in soak):
            self._outcome.skip("memory", "The server does not report process_resident_memory_bytes.")
        elif (growth := memory_growth(soak)) is None:
            self._outcome.skip("memory", "The prefix cache was not full for long enough. Raise --duration.")
        else:
            change, most = (
                f"It changed by {growth:+.2%} once the prefix cache was full.",
                self._options.max_memory_growth,
            )
            self._outcome.judge(
                "memory", [f"{change} The limit is {most:g}%."] * (100 * growth > most), change
            )

    def _judge_what_was_seen(self) -> None:
        outcome, watch = self._outcome, self._watch
        if watch is None:
            return
        outcome.readings = watch.readings
        if watch.health_seconds and outcome.checks["health"].result != "failed":
            slowest = 1000 * max(watch.health_seconds)
            outcome.judge(
                "health", [], f"{len(watch.health_seconds)} polls; the slowest took {slowest:.0f} ms."
            )
        if outcome.rounds:
            errors = sum((Counter(each.errors) for each in outcome.rounds), Counter[str]())
            # aiperf takes an error within a stream for a success, so the server's own count is asked too.
            counts = [each.failed_requests for each in watch.readings if each.failed_requests is not None]
            if counts and (failed := int(counts[-1] - counts[0])) > errors.total():
                errors["The server counted a request as failed."] = failed - errors.total()
            answered = sum(each.answered for each in outcome.rounds)
            if errors or outcome.soak:
                outcome.judge("errors", _commonest(errors), f"None, in {answered} answered requests.")
        if self._options.no_probes:
            outcome.skip("probes", "--no_probes was given.")
        elif self._probes and self._probes.asked:
            same = f"All {self._probes.asked} had the idle answer's bits."
            outcome.judge("probes", _commonest(Counter(self._probes.faults)), same)


async def _learn_model_name(client: HttpClient) -> None:
    try:
        name = msgspec.json.decode(await client.fetch("/v1/models"))["data"][0]["id"]
    except (RequestFailedError, RefusedError) as error:
        raise StageError(f"The server does not list its models. {error}") from None
    client.deployment = client.deployment._replace(model=name)


async def _with_progress(load: OwnLoad | AiperfLoad, round: Round) -> Figures:
    if isinstance(load, OwnLoad) and round.requests:
        with progress("Requests", round.requests) as advance:
            return await load.run(round, advance)
    with progress("Seconds", None if round.seconds is None else int(round.seconds)) as advance:
        clock = asyncio.create_task(_tick(advance))
        try:
            return await load.run(round, lambda: None)
        finally:
            clock.cancel()


async def _tick(advance: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(1)
        advance()


async def _repeat(poll: Callable[[], Awaitable[object]]) -> None:
    while True:
        await poll()
        await asyncio.sleep(POLL_SECONDS)


def _commonest(faults: Counter[str]) -> list[str]:
    return [f"{count} times: {printable(fault)}" for fault, count in faults.most_common(_MOST_FAULTS_SHOWN)]
