"""A server's life from bind to exit.

The order of the start matters. The port is bound first, so that a clash is found at once. The
model starts loading next, and only then is the HTTP stack imported, so that the two overlap.
"""

import logging
import os
import sys

from tailrace.server.alarm import Alarm
from tailrace.server.listen import listen, url_of
from tailrace.server.options import ServeArgs

logger = logging.getLogger(__name__)


def serve(args: ServeArgs) -> int:
    """Runs on the main thread until a signal or a failure, and returns the exit code.

    Raises the error of a load that fails. If a load or a step is still running at the end, the
    process exits from here, because Python cannot be finalized under native code.
    """
    sockets = listen(args.host, args.port)
    alarm = Alarm()
    logger.info("Listening on %s, and loading %s", url_of(sockets[0]), args.model)

    from tailrace.service import ModelManager

    models = ModelManager(args.llm_args(), args.served_model_name, on_change=alarm.ring)
    try:
        from tailrace.server.supervisor import supervise

        supervise(args, sockets, models, alarm)
    finally:
        has_stopped = models.shutdown(timeout=0)
    if models.load_error is not None:
        raise models.load_error
    if models.engine_died:
        logger.error("Exiting, because the engine has failed")
    code = int(models.engine_died)
    if not has_stopped:
        logging.shutdown()
        sys.stdout.flush()
        os._exit(code)
    return code
