"""The prediction layer on the card."""

from torch import Tensor

from tailrace.backends.cuda.sampler import Sampler
from tailrace.backends.prediction import LayerPredictor
from tailrace.backends.slots import StepRows
from tailrace.ops.cuda import CudaDevice, Plan, StepShape, StepTables
from tailrace.ops.cuda.launch import run_all


class CudaPredictor(LayerPredictor):
    def __init__(
        self, device: CudaDevice, layer: Plan, logits: Plan, tables: StepTables, sampler: Sampler
    ) -> None:
        for node in layer.nodes:
            if node.op == "embedding":
                node.settings["ahead"] = 1
        self._device, self._tables, self._sampler = device, tables, sampler
        self.layer, self.logits = layer, logits

    def _predict(self, states: Tensor, rows: StepRows) -> Tensor:
        assert self.layer.given is not None
        self.layer.given[: len(states)].copy_(states)
        run_all(self.layer.launches(self._tables.write(rows.positions, rows.slots, rows.wanted, rows.counts)))
        return self.layer.output[: len(rows.wanted)]

    def _draw(self, states: Tensor, rows: StepRows) -> list[int]:
        self._tables.write(rows.positions, rows.slots, rows.wanted, rows.counts)
        for first in range(0, len(states), self.logits.max_rows):
            tile = states[first : first + self.logits.max_rows]
            self.logits.inputs[0][: len(tile)].copy_(tile)
            run_all(self.logits.launches(StepShape(len(tile), len(tile))))
            self._sampler.logits[: len(tile)].copy_(self.logits.output[: len(tile)])
            run_all(self._sampler.launches(first, len(tile), scores=False))
        tokens: list[int] = self._device.download([self._sampler.tokens[: len(states)]]).wait()[0].tolist()
        return tokens
