"""Decides whether a checkpoint goes to its native target or to autodeploy, without importing the latter."""

import logging
from importlib.util import find_spec

from msgspec.structs import replace

from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError, DeviceError
from tailrace.models import NoTarget, resolve_target

logger = logging.getLogger(__name__)

AUTODEPLOY_EXTRA = "pip install 'tailrace[autodeploy]'"


def with_backend_settled(checkpoint: Checkpoint, args: LlmArgs) -> LlmArgs:
    args, reason = choose_backend(checkpoint, args)
    if reason is not None:
        logger.warning("Falling back to the autodeploy backend. %s", reason)
    return args


def choose_backend(checkpoint: Checkpoint, args: LlmArgs) -> tuple[LlmArgs, str | None]:
    """For a device that is settled. Also the route's reason, if it is why autodeploy is used."""
    if args.backend == "mocker":
        return args, None
    if args.backend in ("autodeploy", "_autodeploy") or args.modeling_v2 == "off":
        if obstacle := _obstacle(checkpoint, args):
            raise ConfigError(obstacle)
        return args if args.backend == "autodeploy" else replace(args, backend="autodeploy"), None
    try:
        resolve_target(checkpoint.config, args)
        return args, None
    except NoTarget as error:
        reason = str(error)
    if not (obstacle := _obstacle(checkpoint, args)):
        return replace(args, backend="autodeploy"), reason
    message = reason if args.modeling_v2 == "require" else f"{reason} {obstacle}"
    if args.device == "cuda":
        choose_backend(checkpoint, replace(args, device="cpu"))  # If that fails too, the device is no cause.
        raise DeviceError(message)
    raise NoTarget(message)


def _obstacle(checkpoint: Checkpoint, args: LlmArgs) -> str | None:
    if args.modeling_v2 == "require":
        return "modeling_v2 'require' asks for a native target, so the backend cannot be autodeploy."
    if args.world_size > 1:
        return "The autodeploy backend cannot honour tensor_parallel_size or pipeline_parallel_size."
    if args.asked_speculation is not None:
        return "The autodeploy backend cannot honour speculative_config."
    if args.lora_config is not None:
        return "The autodeploy backend cannot honour lora_config."
    if checkpoint.is_gguf:
        return "The autodeploy backend does not read GGUF files."
    if checkpoint.quant_method == "fp8":  # transformers misreads a matrix whose last blocks are smaller.
        return "The autodeploy backend does not read quant_method 'fp8'."
    return missing_extra()


def missing_extra() -> str | None:
    if missing := [name for name in ("torch", "transformers", "PIL") if find_spec(name) is None]:
        return f"The autodeploy backend needs its extra, and {missing[0]} is missing: {AUTODEPLOY_EXTRA}."
    return None
