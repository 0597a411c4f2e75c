"""`tailrace chat`."""

from typing import Any

import click

from tailrace.cli.flags import MODEL_FLAGS, NO_TELEMETRY, gather, parameters
from tailrace.cli.logs import log_to_stderr
from tailrace.config import LlmArgs

_OWN_OPTIONS = [
    click.Option(["--system"], metavar="TEXT", help="The system message."),
    click.Option(["--temperature"], type=float, help="By default, the model's own, or 1."),
    click.Option(["--max_tokens"], type=click.IntRange(min=1), help="Most tokens of each reply."),
    click.Option(["--seed"], type=int, help="Makes the replies repeatable."),
]


@click.command(
    params=[
        click.Argument(["model"], required=False),
        *_OWN_OPTIONS,
        *parameters(LlmArgs, MODEL_FLAGS),
        NO_TELEMETRY,
    ]
)
def chat(
    system: str | None, temperature: float | None, max_tokens: int | None, seed: int | None, **given: Any
) -> int:
    """Talk with MODEL in the terminal. Ctrl-C stops a reply, /clear starts again, and Ctrl-D ends."""
    args = gather(LlmArgs, MODEL_FLAGS, given, defaults={})
    log_to_stderr("warning")

    from tailrace.cli.conversation import converse
    from tailrace.types import SamplingParams

    return converse(args, system, SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed))
