"""`tailrace serve`."""

import os
from typing import Any

import click

from tailrace.cli.flags import MODEL_FLAGS, NO_TELEMETRY, Flag, gather, parameters
from tailrace.cli.logs import log_to_stderr
from tailrace.server.options import ServeArgs

API_KEY_VARIABLE = "TAILRACE_API_KEY"

FLAGS = (
    Flag("host", "Address to listen on. 0.0.0.0 lets other machines in."),
    Flag("port", "Port to listen on; 0 takes any free one."),
    Flag("served_model_name", "The name that requests use. By default, MODEL as written."),
    Flag("api_key", f"Require this key everywhere but / and /health. By default, ${API_KEY_VARIABLE}."),
    Flag("allowed_origins", "Origins whose web pages may call the server, separated by commas, or *."),
    Flag("allowed_hosts", "Host names that the server answers to besides localhost, as behind a proxy."),
    Flag("shutdown_grace", "Seconds that open requests may run on after SIGTERM or SIGINT."),
    Flag("log_level", "Least level to log."),
    *MODEL_FLAGS,
)


@click.command(
    params=[click.Argument(["model"], required=False), *parameters(ServeArgs, FLAGS), NO_TELEMETRY]
)
def serve(**given: Any) -> int:
    """Serve MODEL, a Hugging Face name or a folder, over OpenAI's and Anthropic's HTTP APIs."""
    args = gather(ServeArgs, FLAGS, given, defaults={"api_key": os.environ.get(API_KEY_VARIABLE)})
    log_to_stderr(args.log_level)

    from tailrace.server import lifecycle

    return lifecycle.serve(args)
