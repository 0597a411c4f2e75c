"""Decides whether a checkpoint goes to its native target or to autodeploy, without importing the latter."""

import logging
from importlib.util import find_spec

from msgspec.structs import replace

from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.models import NoTarget, resolve_target

logger = logging.getLogger(__name__)

INSTALL_EXTRA = "pip install 'tailrace[autodeploy]'"


def with_backend_settled(checkpoint: Checkpoint, args: LlmArgs) -> LlmArgs:
    if args.backend == "mocker":
        return args
    reason = None
    if args.backend not in ("autodeploy", "_autodeploy") and args.modeling_v2 != "off":
        try:
            resolve_target(checkpoint.config, args)
            return args
        except NoTarget as error:
            if args.modeling_v2 == "require" or checkpoint.is_gguf:
                raise
            reason = str(error)
    elif args.modeling_v2 == "require":
        raise ConfigError(
            "modeling_v2 'require' asks for a native target, so the backend cannot be autodeploy."
        )
    if checkpoint.is_gguf:
        raise ConfigError("The autodeploy backend does not read GGUF files.")
    if missing := [name for name in ("torch", "transformers", "PIL") if find_spec(name) is None]:
        advice = f"The autodeploy backend needs its extra, and {missing[0]} is missing: {INSTALL_EXTRA}."
        raise ConfigError(advice) if reason is None else NoTarget(f"{reason} {advice}")
    if reason is not None:
        logger.warning("Falling back to the autodeploy backend. %s", reason)
    return args if args.backend == "autodeploy" else replace(args, backend="autodeploy")
