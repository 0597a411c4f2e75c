"""One rank: a backend for its part of the model, which obeys the engine's calls."""

import gc
import hashlib
import json
import os
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import Store  # type: ignore[attr-defined]

from tailrace.backends.interface import Backend
from tailrace.backends.ranks.crew import Failure, Loaded
from tailrace.backends.ranks.peers import Peers
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import DeviceError, EngineError, TailraceError
from tailrace.layers.shard import Shard
from tailrace.version import __version__

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class Rank:
    def __init__(self, number: int, open_store: Callable[[int], Store], *, shares_gpus: bool) -> None:
        """`open_store` takes the number of ranks. If it `shares_gpus`, all the ranks see the same ones."""
        self._number, self._open_store, self._shares_gpus = number, open_store, shares_gpus
        self._backend: Backend

    def obey(self, call: bytes) -> Any:
        """The answer, a `Failure`, or None for a call that has no answer."""
        try:
            name, *arguments = pickle.loads(call)
            return self._load(*arguments) if name == "load" else getattr(self._backend, name)(*arguments)
        except TailraceError as error:
            return Failure(error)
        except Exception as error:  # Another class might make the engine's process import torch.
            ours = EngineError(f"Rank {self._number} failed: {error!r:.2000}")
            ours.add_note(traceback.format_exc())
            return Failure(ours)

    def _load(self, args: LlmArgs) -> Loaded:
        torch.set_num_threads(1)  # It only copies and adds, and its threads would spin on our kernels' cores.
        transport = "gloo"
        if args.device == "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            transport = "nccl"
            if self._shares_gpus:
                _put_own_gpu_first(self._number, args.world_size)
        checkpoint = Checkpoint.open(args.model, args.revision)
        shard = Shard(self._number, *args.parallel_sizes.values())
        peers = Peers(shard, self._open_store(args.world_size), transport)
        peers.require_same("version of Tailrace", __version__)
        peers.require_same("copy of the model", _fingerprint(checkpoint))
        if args.device == "cuda":
            from tailrace.backends.cuda import CudaBackend

            self._backend = CudaBackend(checkpoint, args, peers=peers)
        else:
            from tailrace.backends.cpu import CpuBackend

            self._backend = CpuBackend(checkpoint, args, peers)
        gc.freeze()  # A full collection would walk all of torch, while every other rank waits.
        return Loaded(self._backend.info, peers.weight_bytes, transport)


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of the config and of samples of the weights: a rank must not read them all."""
    digest = hashlib.sha256(json.dumps(dict(checkpoint.config), sort_keys=True, default=repr).encode())
    for path in checkpoint.weight_files():
        with path.open("rb") as file:
            size = path.stat().st_size
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
    return digest.hexdigest()[:16]


def _put_own_gpu_first(number: int, ranks: int) -> None:
    """Our kernels use the first GPU. The others stay visible, for NCCL's direct copies."""
    count = torch.cuda.device_count()  # It asks NVML, so CUDA has yet to read the variable.
    if count < ranks:
        raise DeviceError(f"{ranks} ranks need a GPU each, and this machine shows {count}.")
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:ranks]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards[number:] + cards[:number])
