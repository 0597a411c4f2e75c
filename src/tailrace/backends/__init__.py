"""A backend runs one scheduled step and returns the sampled tokens. Each is imported only when chosen."""

from tailrace.backends.interface import Backend
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs


def load_backend(checkpoint: Checkpoint, args: LlmArgs) -> Backend:
    from tailrace.backends.native import NativeBackend

    return NativeBackend(checkpoint, args)
