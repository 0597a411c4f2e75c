"""The residual is several streams side by side. Each block reads a mixture of them, and adds to each."""

from collections.abc import Callable

from tailrace.layers.decoder_spec import DecoderSpec
from tailrace.layers.norm import RmsNorm
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor


def stream_norm(weights: Weights, module: str, spec: DecoderSpec, streams: int) -> RmsNorm:
    return RmsNorm(weights, module, spec.hidden_size, spec.epsilon, spec.norm_offset, streams)


class Connection:
    def __init__(
        self, weights: Weights, module: str, spec: DecoderSpec, streams: int, rank: int, adds: bool = True
    ) -> None:
        self.streams, self.widths = streams, [rank, streams * adds]
        self.norm = stream_norm(weights, f"{module}.hc_norm", spec, streams)
        modules = {f"{module}.input_mix_weight_down": rank} | (
            {f"{module}.block_inject_weight": streams} if adds else {}
        )
        self.down = weights.matrix(modules, streams * spec.hidden_size)
        self.up = weights.matrix({f"{module}.input_mix_weight_up": streams * spec.hidden_size}, rank)

    def read(self, ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture, and the logits of what each stream is to gain."""
        normed = self.norm(ops, x)
        low, gains = ops.split(ops.scale(ops.linear(normed, self.down), 1 / self.streams), self.widths)
        return ops.mix_streams(normed, ops.linear(ops.gated(low, low), self.up), self.streams), gains

    def around(self, ops: Ops, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        mixture, gains = self.read(ops, x)
        return ops.spread(block(mixture), gains, 2, x)
