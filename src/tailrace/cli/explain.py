"""`tailrace explain`."""

from typing import Any

import click

from tailrace.cli.flags import MODEL_FLAGS, NO_TELEMETRY, gather, parameters
from tailrace.config import LlmArgs


@click.command(
    params=[click.Argument(["model"], required=False), *parameters(LlmArgs, MODEL_FLAGS), NO_TELEMETRY],
    short_help="Say how a model would be served, and in how much memory.",
)
def explain(**given: Any) -> int:
    """Say how MODEL would be served with these options, why, and in how much memory. Fetches no weights."""
    args = gather(LlmArgs, MODEL_FLAGS, given, defaults={})

    from tailrace.service.preflight import explain

    for name, text in explain(args).items():
        click.echo(f"{name + ':':14}{text if text.isprintable() else ascii(text)}")
    return 0
