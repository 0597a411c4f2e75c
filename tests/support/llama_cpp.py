"""llama.cpp's source, for the published templates and vocabularies in it. It is downloaded on first use."""

from functools import cache
from pathlib import Path

from benchmarks.peers import Peers

PEERS = Peers(Path.home() / ".cache/tailrace-benchmarks")


@cache
def llama_cpp_source():
    return PEERS.llama_package() / "vendor/llama.cpp"
