"""The packages that ranks need beyond the base install."""

from importlib.util import find_spec

from tailrace.config import LlmArgs
from tailrace.errors import ConfigError

INSTALL_EXTRA = "pip install 'tailrace[distributed]'"


def require_packages(args: LlmArgs) -> None:
    for name in "torch", *(["ray"] if args.orchestrator_type == "ray" else []):
        if find_spec(name) is None:
            raise ConfigError(
                f"Splitting a model needs the distributed extra, and {name} is missing: {INSTALL_EXTRA}."
            )
