"""Where a command's log goes."""

import logging

# trtllm-serve's levels.
LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "verbose": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "internal_error": logging.CRITICAL,
}


def log_to_stderr(level_name: str) -> None:
    """Libraries are heard only when they warn."""
    level = LEVELS[level_name]
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=max(level, logging.WARNING),
    )
    logging.getLogger("tailrace").setLevel(level)
