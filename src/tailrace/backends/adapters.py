"""Where an adapter's modules lie in a model's matrices, and which adapter each running sequence has."""

import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tailrace.backends.interface import Step
from tailrace.ops.graph import Node
from tailrace.ops.interface import Integers, Matrix, ModulePlace, StackedUpdate

if TYPE_CHECKING:
    from tailrace.backends.kv_range import AdapterCheck
    from tailrace.checkpoint.lora.adapter import Updates


class AdaptableModules:
    """Those whose matrix goes through `linear` in a step. Experts, tables and the head do not."""

    def __init__(
        self, places: Mapping[str, ModulePlace], forward: Iterable[Node], check: "AdapterCheck"
    ) -> None:
        """`check` raises for an adapter that the model cannot run."""
        self._check = check
        multiplied = {id(node.settings["matrix"]) for node in forward if node.op == "linear"}
        self.places = {name: place for name, place in places.items() if id(place.matrix) in multiplied}
        self.shapes = {name: (place.rows, place.matrix.inputs) for name, place in self.places.items()}

    def by_matrix(self, updates: "Updates") -> list[tuple[Matrix, list[StackedUpdate]]]:
        """Each matrix's updates are in the order of their rows."""
        found: dict[int, tuple[Matrix, list[StackedUpdate]]] = {}
        for module, (matrix, first_row, _) in self.places.items():
            if module in updates:
                found.setdefault(id(matrix), (matrix, []))[1].append(
                    StackedUpdate(first_row, *updates[module])
                )
        self._check(list(found.values()))
        return list(found.values())


class SlotAdapters:
    def __init__(self) -> None:
        # Its requests keep an adapter alive. A slot that one of them once had must not.
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def of_step(self, step: Step) -> tuple[list[Any], Integers | None]:
        """The weights of the step's adapters and, if it has any, each row's index among them or -1."""
        for admission in step.new_sequences:
            self._weights.pop(admission.slot, None)
            if admission.adapter is not None:
                self._weights[admission.slot] = admission.adapter.weights
        if not self._weights:
            return [], None
        ids: dict[Any, int] = {}
        by_chunk = [
            -1 if weights is None else ids.setdefault(weights, len(ids))
            for weights in map(self._weights.get, step.slots)
        ]
        return list(ids), np.array(by_chunk, np.int32).repeat(step.counts) if ids else None
