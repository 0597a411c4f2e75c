"""The fast path: a step's tokens run as one packed sequence, through our paged attention."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tailrace.backends.autodeploy.kernels import AttentionSpec, Pages
from tailrace.backends.autodeploy.model import Model
from tailrace.backends.autodeploy.sequences import TYPE_INPUTS, Piece, Sequences
from tailrace.ops.interface import Integers
from tailrace.ops.kv_ranges import NARROW_FORMATS, Magnitudes, Sizes, effect_on_scores, why_unfit

# Real keys and values may be this many times larger than those of the few sampled tokens.
SAMPLE_MARGIN = 32

_IMPLEMENTATION = "tailrace"
_PAGEABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# The attention arguments that have no effect on a packed sequence, or that `AttentionSpec` covers.
_KNOWN_ARGUMENTS = {
    *("dropout", "scaling", "sliding_window", "softcap", "s_aux", "is_causal"),
    *("position_ids", "use_cache", "cache_position", "return_dict", "logits_to_keep", *TYPE_INPUTS),
}

# transformers looks attention up by name in a global registry, so the current pass is kept by thread.
_current = threading.local()


def unfit_formats(call: int, q: Tensor, k: Tensor, v: Tensor) -> dict[str, str]:
    """Returns the KV cache formats that cannot hold this call's keys or values, each with the reason.

    The inputs are [1, head, token, dimension].
    """
    queries, keys, values = map(_sizes, (q, k, v))

    def on_output(magnitudes: Magnitudes) -> float:
        """The output projection is unknown here, so every channel is assumed to matter equally."""
        return float(np.linalg.norm(magnitudes[values.typical > 0] / values.typical[values.typical > 0]))

    reasons = {}
    on_scores = partial(effect_on_scores, queries.typical, head_dim=k.shape[3])
    for format in NARROW_FORMATS:
        if reason := why_unfit(format, keys, k.shape[3], on_scores):
            reasons[format] = f"the keys of attention layer {call} {reason}"
        elif reason := why_unfit(format, values, v.shape[3], on_output):
            reasons[format] = f"the values of attention layer {call} {reason}"
    return reasons


def _sizes(heads: Tensor) -> Sizes:
    rows = heads[0].transpose(0, 1).flatten(1).double().abs()
    return Sizes(rows.square().mean(0).sqrt().numpy(), SAMPLE_MARGIN * rows.amax(0).numpy())


class _Mask(NamedTuple):
    sees: Callable[..., Tensor]
    """transformers' mask function, of (batch index, head, query position, key position)."""


AttentionInterface.register(_IMPLEMENTATION, lambda *args, **kwargs: _current.attend(*args, **kwargs))
AttentionMaskInterface.register(_IMPLEMENTATION, lambda **kwargs: _current.mask(kwargs["mask_function"]))


@contextmanager
def _our_attention(model: Model, attend: Callable[..., Any], mask: Callable[[Any], Any]) -> Iterator[None]:
    config = model.config
    _current.attend, _current.mask = attend, mask
    own, config._attn_implementation_internal = config._attn_implementation, _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation_internal = own
        del _current.attend, _current.mask


def find_attention(
    model: Model, context: int, max_rows: int, type_inputs: Sequence[str]
) -> list[AttentionSpec]:
    """Describes each attention call, or raises with the reason why the model cannot be paged.

    A short trace cannot reveal a sliding window, so the window is read from the mask function at the end of
    the context.
    """
    if others := set(getattr(model.config, "layer_types", None) or ()) - _PAGEABLE_LAYERS:
        raise NotImplementedError(f"it has layers of the type {min(others)}")
    if getattr(model.module, "_is_stateful", False):
        raise NotImplementedError("it has recurrent state")
    # Llama 4 counts these positions itself, and they change nothing until `floor_scale`.
    is_tuned = getattr(model.config, "attn_temperature_tuning", False)
    if is_tuned and max(context, max_rows) >= model.config.floor_scale:
        raise NotImplementedError("it scales far queries by their place in the batch")
    window_of = cache(lambda mask: _window(mask, context))
    specs: list[AttentionSpec] = []
    is_bidirectional: list[bool] = []

    def describe(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> None:
        if unknown := [
            name
            for name, value in given.items()
            if name not in _KNOWN_ARGUMENTS and value not in (None, False)
        ]:
            raise NotImplementedError(f"its attention takes {unknown[0]}")
        if not isinstance(mask, _Mask) or q.shape[2] != k.shape[2] or len(q) != 1:
            raise NotImplementedError("its attention has masks or keys of its own")
        scale, sinks = given.get("scaling"), given.get("s_aux")
        specs.append(
            AttentionSpec(
                heads=q.shape[1],
                kv_heads=k.shape[1],
                head_dim=max(k.shape[3], v.shape[3]),
                scale=float(q.shape[3] ** -0.5 if scale is None else scale),
                window=window_of(mask),
                cap=float(given.get("softcap") or 0),
                sinks=None if sinks is None else sinks.float().flatten().numpy().copy(),
                sees_images_whole=False,
                unfit_formats=unfit_formats(len(specs), q, k, v),
            )
        )

    def look_ahead(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: _Mask, **_: Any) -> None:
        is_bidirectional.append(bool(mask.sees(*torch.tensor([0, 0, 1, 2]))))

    def trace(observe: Callable[..., None], **more: Tensor) -> None:
        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **given: Any) -> Any:
            observe(module, q, k, v, attention_mask, **given)
            return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]), None

        ids = model.tensor([[0, 1, 2, 3]])
        with _our_attention(model, attend, _Mask):
            model.run({"input_ids": ids, "position_ids": ids, "use_cache": False, **more}, [3])

    trace(describe)
    if not specs:
        raise NotImplementedError("it does not use transformers' attention interface")
    if "token_type_ids" not in type_inputs:
        return specs
    trace(look_ahead, token_type_ids=model.tensor([[0, 1, 1, 0]]))
    return [
        spec._replace(sees_images_whole=ahead) for spec, ahead in zip(specs, is_bidirectional, strict=True)
    ]


def _window(mask: _Mask, context: int) -> int:
    keys, zero = torch.arange(context), torch.tensor(0)
    window = int(mask.sees(zero, zero, keys[-1], keys).sum())
    for query in keys[-1], keys[context * 2 // 3], keys[context // 2], keys[0]:
        if not torch.equal(mask.sees(zero, zero, query, keys), (keys <= query) & (keys > query - window)):
            raise NotImplementedError("its attention mask is neither causal nor a sliding window")
    return window % context


class PagedPath:
    def __init__(
        self, model: Model, sequences: Sequences, specs: Sequence[AttentionSpec], pages: Pages
    ) -> None:
        self._model, self._sequences, self._specs, self._pages = model, sequences, specs, pages
        self._call = 0

    def joins(self, before: Piece, piece: Piece) -> bool:
        return before.image is None and piece.image is None

    def run(self, pieces: Sequence[Piece], wanted: Integers) -> Tensor:
        batch, counts = self._sequences.batch(pieces)
        self._pages.begin(batch, counts)
        self._call = 0
        inputs = self._sequences.inputs(pieces, batch)
        with _our_attention(self._model, self._attend, lambda _: None):
            logits, _ = self._model.run(inputs | {"use_cache": False}, wanted)
        if self._call != len(self._specs):
            raise NotImplementedError("its calls to attention vary")
        return logits

    def fail(self, pieces: Sequence[Piece], dtype: torch.dtype) -> None:
        """Writes NaN to the pieces' KV blocks, so that a sequence that shares them fails too."""
        batch, counts = self._sequences.batch(pieces)
        self._pages.begin(batch, counts)
        for call, spec in enumerate(self._specs):
            q = torch.full(
                (len(batch.ids), spec.heads * spec.head_dim), np.nan, dtype=dtype, device=self._model.place
            )
            keys = q[:, : spec.kv_heads * spec.head_dim]
            self._pages.attend(call, q, keys, keys)

    def _attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        call, rows, value_dim = self._call, q.shape[2], v.shape[3]
        self._call += 1
        head_dim = self._specs[call].head_dim
        if q.shape[3] != value_dim:
            q, k, v = (functional.pad(each, (0, head_dim - each.shape[3])) for each in (q, k, v))
        y = self._pages.attend(call, *(each.transpose(1, 2).reshape(rows, -1) for each in (q, k, v)))
        y = y.view(1, rows, -1, head_dim)
        return y if value_dim == head_dim else y[..., :value_dim].contiguous(), None
