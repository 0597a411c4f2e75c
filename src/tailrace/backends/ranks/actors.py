"""Ranks as Ray actors in a placement group, on a cluster that is already running."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tailrace import ray_cluster
from tailrace.backends.plain_pickle import pickled
from tailrace.backends.ranks.actor import RankActor
from tailrace.backends.ranks.crew import CAUSE_SECONDS, Failure
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError, EngineError

logger = logging.getLogger(__name__)

PLACEMENT_SECONDS = 120
_PULSE_SECONDS = 1


class Actors:
    """Ray ends the actors and frees their group if this process dies."""

    kind = "Ray actors"

    def __init__(self, args: LlmArgs) -> None:
        ray_cluster.join(shows_actors_logs=True)
        self._closing = threading.Event()
        self._actors: list[Any] = []
        needs = {"CPU": float(args.threads or 1)} | ({"GPU": 1.0} if args.device == "cuda" else {})
        self._group = placement_group([needs] * args.world_size, strategy="PACK")
        try:
            self._place(needs, args.world_size)
        except BaseException:
            self.close()
            raise

    def tell(self, call: tuple[Any, ...]) -> None:
        self._send(call)

    def ask(self, call: tuple[Any, ...]) -> list[Any]:
        return self._answers(self._send(call))

    def watch(self, on_death: Callable[[EngineError], None]) -> None:
        def run() -> None:
            try:
                while not self._closing.wait(_PULSE_SECONDS):
                    self._answers([each.pulse.remote() for each in self._actors])
            except EngineError as death:
                if not self._closing.is_set():
                    on_death(death)

        threading.Thread(target=run, name="tailrace-ranks", daemon=True).start()

    def close(self) -> None:
        if not self._closing.is_set() and ray.is_initialized():
            self._closing.set()
            for actor in self._actors:
                ray.kill(actor)
            remove_placement_group(self._group)

    def _place(self, needs: dict[str, float], count: int) -> None:
        wanted = (
            f"{count} ranks with {' and '.join(f'{number:g} {name}' for name, number in needs.items())} each"
        )
        logger.info("Waiting for Ray to place %s", wanted)
        if not self._group.wait(PLACEMENT_SECONDS):
            free = ray.available_resources()
            found = " and ".join(f"{free.get(name, 0):g} {name}" for name in needs)
            raise ConfigError(
                f"Ray could not place {wanted} within {PLACEMENT_SECONDS} s. It has {found} free."
            )
        remote: Any = ray.remote(RankActor)
        for bundle in range(count):
            place = PlacementGroupSchedulingStrategy(self._group, bundle)
            options = {
                "num_cpus": needs["CPU"],
                "num_gpus": needs.get("GPU", 0),
                "scheduling_strategy": place,
            }
            self._actors.append(remote.options(**options).remote())
        # A stage's ranks exchange the most, so a node's actors get consecutive numbers.
        nodes = self._answers([each.node.remote() for each in self._actors])
        self._actors = [self._actors[index] for index in sorted(range(count), key=nodes.__getitem__)]
        (meeting,) = self._answers([self._actors[0].host_meeting.remote(count)])
        self._answers([each.become.remote(rank, *meeting) for rank, each in enumerate(self._actors)])

    def _send(self, call: tuple[Any, ...]) -> list[Any]:
        data = pickled(call)
        return [each.obey.remote(data) for each in self._actors]

    def _answers(self, futures: Sequence[Any]) -> list[Any]:
        """In whatever order they come, since the others may wait for ever for a rank that has failed."""
        answers, waiting = {}, list(futures)
        while waiting:
            (future,), waiting = ray.wait(waiting)
            answers[future] = answer = _get(future, futures.index(future))
            if isinstance(answer, Failure):
                if isinstance(answer.error, EngineError) and waiting:
                    for other in ray.wait(waiting, num_returns=len(waiting), timeout=CAUSE_SECONDS)[0]:
                        _get(other, futures.index(other))
                raise answer.error
        return [answers[each] for each in futures]


def _get(future: Any, rank: int) -> Any:
    try:
        return ray.get(future)
    except RayError as error:
        raise EngineError(f"Rank {rank} is lost. Ray says: {error!s:.1000}") from None
