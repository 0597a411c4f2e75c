"""The `tailrace` command. It parses and delegates, and imports a command's work only to run it."""

import os
import sys
from typing import NoReturn

import click

from tailrace.cli import serve
from tailrace.errors import TailraceError
from tailrace.version import __version__


@click.group(
    commands=[serve.serve],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("-", "_"),
        "max_content_width": 110,
    },
)
@click.version_option(__version__, prog_name="tailrace", message="%(prog)s %(version)s")
def tailrace() -> None:
    """An LLM inference engine and server. Every flag may be written with _ or -."""


def main(arguments: list[str] | None = None) -> NoReturn:
    # We use no BLAS, and its idle threads would slow the start and take cores from ours.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        sys.exit(tailrace.main(arguments or ["--help"], prog_name="tailrace", standalone_mode=False))
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except TailraceError as error:
        _fail(str(error), 1)
    except click.Abort:
        sys.exit(130)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"tailrace: error: {' '.join(message.splitlines())}", err=True)
    sys.exit(code)
