"""Which blocks hold what a sequence needs of its first positions. Both ends work this out alike."""

from typing import NamedTuple

from tailrace.backends.interface import BackendInfo, RecentPool

# An engine copies one between two steps, which takes a few milliseconds. A larger block goes alone.
PIECE_BYTES = 8 * 2**20


class Piece(NamedTuple):
    """Blocks of one pool, by their places in a sequence's table."""

    is_recent: bool
    indices: range
    size: int
    """In bytes."""


def recent_indices(recent: RecentPool | None, block_size: int, positions: int) -> range:
    """Those that the token after `positions` reads, or adds to."""
    if recent is None:
        return range(0)
    first_read = max(0, positions + 1 - recent.window) if recent.window else positions - 1
    return range(first_read // block_size, -(-positions // block_size))


def pieces_of(info: BackendInfo, positions: int, first_block: int) -> list[Piece]:
    """The receiver has the whole pool's blocks before `first_block`."""
    pools = [(False, range(first_block, -(-positions // info.block_size)), info.block_bytes)]
    if info.recent:
        pools.append((True, recent_indices(info.recent, info.block_size, positions), info.recent.block_bytes))
    pieces = []
    for is_recent, indices, block_bytes in pools:
        if block_bytes:  # Where every layer has a window, the whole pool holds nothing.
            count = max(1, PIECE_BYTES // block_bytes)
            runs = (indices[start : start + count] for start in range(0, len(indices), count))
            pieces += [Piece(is_recent, run, len(run) * block_bytes) for run in runs]
    return pieces
