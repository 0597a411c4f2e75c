"""Where an adapter's modules lie in a model's matrices, and which adapter each running sequence has."""

import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tailrace.backends.interface import Step
from tailrace.checkpoint.weights import UNUSED
from tailrace.layers.weights import ModuleShard
from tailrace.ops.graph import Node
from tailrace.ops.interface import Floats, Integers, LoraUpdate, Matrix

if TYPE_CHECKING:
    from tailrace.backends.kv_range import AdapterCheck
    from tailrace.checkpoint.lora import Updates


class AdaptableModules:
    """The modules whose matrix goes through `linear` in a step. Experts, embedding and lm_head do not."""

    def __init__(
        self,
        shards: Mapping[str, ModuleShard],
        unused: Iterable[str],
        forward: Iterable[Node],
        check: "AdapterCheck",
    ) -> None:
        """`check` raises for an adapter that the model cannot run."""
        self._check = check
        multiplied = {id(node.settings["matrix"]) for node in forward if node.op == "linear"}
        self._shards = {name: each for name, each in shards.items() if id(each.place.matrix) in multiplied}
        self.places = {name: each.place for name, each in self._shards.items()}
        self.shapes = {name: each.shape for name, each in self._shards.items()}
        self.shapes |= dict.fromkeys(unused, UNUSED)

    def by_matrix(self, updates: "Updates") -> list[tuple[Matrix, list[LoraUpdate]]]:
        """This rank's slices of the updates. Each matrix's are in the order of their rows."""
        found: dict[int, tuple[Matrix, list[LoraUpdate]]] = {}
        for module, shard in self._shards.items():
            if (update := updates.get(module)) is not None:
                assert not isinstance(update, np.ndarray), "Only autodeploy replaces whole parameters."
                matrix = shard.place.matrix
                found.setdefault(id(matrix), (matrix, []))[1].append(_sliced(shard, update.down, update.up))
        self._check(list(found.values()))
        return list(found.values())


def _sliced(shard: ModuleShard, down: Floats, up: Floats) -> LoraUpdate:
    """A column-parallel module keeps its rows of `up`, and a row-parallel one its columns of `down`.

    The update is linear in its input, so the module's own all-reduce also sums the ranks' partial updates.
    """
    if list(shard.rows) != [range(len(up))]:
        up = np.concatenate([up[run.start : run.stop] for run in shard.rows])
    down = np.ascontiguousarray(down[:, shard.columns.start : shard.columns.stop])
    return LoraUpdate(shard.place.first_row, down, up)


class SlotAdapters:
    def __init__(self) -> None:
        # Its requests keep an adapter alive. A slot that one of them once had must not.
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def of_step(self, step: Step) -> tuple[list[Any], Integers | None]:
        """The weights of the step's adapters and, if it has any, each row's index among them or -1."""
        for sequence in step.new_sequences:
            self._weights.pop(sequence.slot, None)
            if sequence.adapter is not None:
                self._weights[sequence.slot] = sequence.adapter.weights
        if not self._weights:
            return [], None
        ids: dict[Any, int] = {}
        by_chunk = [
            -1 if weights is None else ids.setdefault(weights, len(ids))
            for weights in map(self._weights.get, step.slots)
        ]
        return list(ids), np.array(by_chunk, np.int32).repeat(step.counts) if ids else None
