"""Chooses between the CPU and a GPU, without the seconds that importing torch takes."""

import ctypes
import logging
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import msgspec

from tailrace.config import LlmArgs
from tailrace.errors import DeviceError

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")

INSTALL_EXTRA = "pip install 'tailrace[cuda]'"
_CUDA_ERROR_NO_DEVICE = 100


class NoGpuError(DeviceError):
    """There is no card at all, so running on the CPU is no surprise."""


def on_chosen_device(args: LlmArgs, load: Callable[[LlmArgs], Loaded]) -> Loaded:
    """Calls `load` with the device settled. For `auto`, a GPU that cannot serve leads to the CPU."""
    if args.device != "cpu":
        try:
            _require_gpu(args)
            loaded = load(msgspec.structs.replace(args, device="cuda"))
        except DeviceError as error:
            if args.device == "cuda":
                raise
            level = logging.INFO if isinstance(error, NoGpuError) else logging.WARNING
            logger.log(level, "Device auto chose the CPU. %s", str(error))
        else:
            if args.device == "auto":
                logger.info("Device auto chose the GPU")
            return loaded
    return load(msgspec.structs.replace(args, device="cpu"))


def _require_gpu(args: LlmArgs) -> None:
    is_interpreted = args.device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"
    if not is_interpreted:
        _require_card()
    if args.threads is not None:
        raise DeviceError("The option 'threads' is for the CPU: leave it out to run on the GPU.")
    if args.kv_cache_config.dtype == "int8":
        raise DeviceError("The int8 KV cache is for the CPU. A GPU's 8-bit cache is 'fp8'.")
    torch = find_spec("torch")
    if torch is None or torch.origin is None or find_spec("triton") is None:
        raise DeviceError(f"Using the GPU needs the cuda extra: {INSTALL_EXTRA}.")
    if not is_interpreted and not Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists():
        raise DeviceError(f"The installed torch was built without CUDA. Uninstall it, then: {INSTALL_EXTRA}.")


def _require_card() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuError(
            "There is no NVIDIA driver (libcuda.so.1). To use a GPU, install one; "
            "in a container, pass the GPU in."
        ) from None
    if (status := driver.cuInit(0)) == _CUDA_ERROR_NO_DEVICE:
        raise NoGpuError("The NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    if status:
        raise DeviceError(f"The NVIDIA driver did not start (CUDA error {status}). Check nvidia-smi.")
