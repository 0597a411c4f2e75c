"""The collectives between ranks, on torch.distributed, for the buffers of either device."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from tailrace.ops.graph import Node
from tailrace.ops.interface import RankGroup

Exchange = Callable[[int], None]
"""Runs a collective on that many rows. It allocates nothing, so a CUDA graph can hold it."""


# torch 2.13 gave it a new name, and warns of the old one.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Group(NamedTuple):
    handle: Any
    members: Sequence[int]


class Communicator:
    """Our all-reduce is an all-gather, and then additions in the ranks' order.

    A ring all-reduce would move fewer bytes among many ranks, but it adds in an order that depends on where a
    value lies in the buffer, and so on the rest of the batch.
    """

    def __init__(self, groups: Mapping[RankGroup, Group]) -> None:
        self._groups = groups
        self._scratches: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def exchange(self, node: Node, y: Tensor | NDArray[Any], x: Tensor | NDArray[Any]) -> Exchange:
        group, y, x = self._groups[node.settings["group"]], torch.as_tensor(y), torch.as_tensor(x)
        match node.op:
            case "all_reduce":
                return self._all_reduce(y, x, group)
            case "all_gather":
                return self._all_gather(y, x, group, node.settings["widths"])
        return self._broadcast(y, x, group, group.members[node.settings["stage"]])

    def _all_reduce(self, y: Tensor, x: Tensor, group: Group) -> Exchange:
        gather = self._gather(x, group, x.shape[1])

        def run(rows: int) -> None:
            total, *others = gather(rows)
            for part in others:
                total = torch.add(total, part, out=y[:rows])
            if not others:
                y[:rows].copy_(total)

        return run

    def _all_gather(self, y: Tensor, x: Tensor, group: Group, widths: Sequence[int]) -> Exchange:
        gather = self._gather(x, group, max(widths))

        def run(rows: int) -> None:
            for part, width, end in zip(gather(rows), widths, accumulate(widths), strict=True):
                y[:rows, end - width : end].copy_(part[:, :width])

        return run

    def _broadcast(self, y: Tensor, x: Tensor, group: Group, source: int) -> Exchange:
        scratch, is_source = self._scratch("own", x, x.shape[1]), dist.get_rank() == source

        def run(rows: int) -> None:
            if is_source:
                scratch[:rows].copy_(x[:rows])
            dist.broadcast(scratch[:rows], source, group.handle)
            y[:rows].copy_(scratch[:rows])

        return run

    def _gather(self, x: Tensor, group: Group, width: int) -> Callable[[int], Sequence[Tensor]]:
        """Gives each rank's rows, padded to `width`."""
        ranks = len(group.members)
        own, every = self._scratch("own", x, width), self._scratch("all", x, width, ranks)

        def run(rows: int) -> Sequence[Tensor]:
            own[:rows, : x.shape[1]].copy_(x[:rows])
            _gather_into(every[: ranks * rows], own[:rows], group.handle)
            return every[: ranks * rows].view(ranks, rows, width).unbind()

        return run

    def _scratch(self, use: str, x: Tensor, width: int, copies: int = 1) -> Tensor:
        """A plan's rows have gaps between them, and a collective takes memory in one piece."""
        key = use, copies * len(x) * width, x.dtype
        if key not in self._scratches:
            self._scratches[key] = torch.empty(key[1], dtype=x.dtype, device=x.device)
        return self._scratches[key].view(-1, width)
