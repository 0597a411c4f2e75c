"""A server's life from bind to exit, whichever listeners it has.

The order of the start matters. The ports are bound first, so that a clash is found at once. The
models start loading next, and only then is the HTTP stack imported, so that the two overlap.
"""

import gc
import logging
import os
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.server.listen import address_of, listen, read_tls
from tailrace.server.options import ServeArgs
from tailrace.server.supervisor import Alarm

logger = logging.getLogger(__name__)

# More than a step of thousands of streams makes and frees. At Python's 700, those objects are taken for
# long-lived, and a full collection stops every request for a fifth of a second, every few seconds.
_NEW_OBJECTS_BEFORE_COLLECTING = 20_000


def serve(args: ServeArgs) -> int:
    """For the command. Runs until a signal, or raises what ended the server."""
    gc.set_threshold(_NEW_OBJECTS_BEFORE_COLLECTING)
    _run(args, on_stuck=_exit_now)
    return 0


def launch_smg_server(
    host: str, port: int, llm_args: Mapping[str, Any], served_model_name: str | None = None
) -> None:
    """Serves gRPC alone, until SIGTERM or SIGINT. `llm_args` are the keys of the YAML file, with `model`.

    Raises whatever else ends it, once the engine has been shut down.
    """
    if "log_level" in llm_args:
        raise ConfigError("log_level is for the command. A program sets the level of the logger 'tailrace'.")
    own = {"host": host, "port": port, "grpc": True}
    named = {} if served_model_name is None else {"served_model_name": served_model_name}
    _run(ServeArgs.parse({**llm_args, **own, **named}), on_stuck=lambda _: None)


def _run(args: ServeArgs, on_stuck: Callable[[BaseException | None], None]) -> None:
    """`on_stuck` is called if a load or a step is still running at the end."""
    specs, tls = args.specs(), read_tls(args)
    with ExitStack() as cleanup:

        def bind(port: int | None, flag: str) -> list[socket.socket]:
            return (
                []
                if port is None
                else [cleanup.enter_context(each) for each in listen(args.host, port, flag)]
            )

        http = bind(None if args.grpc else args.port, "--port")
        grpc = bind(args.port, "--port") if args.grpc else bind(args.grpc_port, "--grpc_port")
        alarm = cleanup.enter_context(Alarm())
        urls = " and ".join(
            f"{scheme}{'s' * bool(tls)}://{address_of(sockets[0])}"
            for scheme, sockets in (("http", http), ("grpc", grpc))
            if sockets
        )
        loading = ", ".join(spec.args.model for spec in specs)
        logger.info("Listening on %s%s", urls, loading and f", and loading {loading}")

        from tailrace.service import ModelManager

        defaults: LlmArgs | None = args.llm_args() if args.allow_model_management else None
        models = ModelManager(
            specs,
            alarm.ring,
            has_echo=args.echo_model,
            managed_defaults=defaults,
            has_peers=args.internal_request_auth_key is not None,
        )
        try:
            models.start()
            from tailrace.server.supervisor import Ports, supervise

            supervise(args, Ports(http, grpc, tls, urls), models, alarm)
            if models.failure is not None:
                raise models.failure
        finally:
            if not models.shutdown(timeout=0):
                on_stuck(sys.exception())


def _exit_now(error: BaseException | None) -> None:
    """Python cannot be finalized under native code."""
    if error is not None:
        logger.error("Exiting: %s", error)
    logging.shutdown()
    os._exit(int(error is not None))
