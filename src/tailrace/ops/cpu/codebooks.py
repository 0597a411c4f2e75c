"""The native module's formats, with the codebooks that some of them need."""

from functools import cache

import numpy as np

from tailrace.ops.cpu import _native

_GRID_FORMATS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


@cache
def native_format(name: str) -> _native.Format:
    """A codebook is handed over as [entry, weight], with each value replaced by its rank."""
    format = _native.Format[name]
    if name in _GRID_FORMATS:
        import gguf

        kind = getattr(gguf.quants, name.upper())
        kind.init_grid()
        ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
        _native.set_codebook(format, ranks.astype(np.uint8))
    elif name == "tq1_0":
        digits = np.arange(3**8)[:, None] // 3 ** np.arange(8) % 3
        _native.set_codebook(format, digits.astype(np.uint8))
    return format
