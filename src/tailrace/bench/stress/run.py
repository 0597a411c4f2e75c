"""A stress run from its options to its reports and its exit code."""

import asyncio
import logging
import shutil
import signal
import tempfile
from pathlib import Path

import uvloop
from rich.console import RenderableType
from rich.text import Text

from tailrace.bench.options import Stress
from tailrace.bench.output_files import check_outputs, write_json, write_text
from tailrace.bench.run import INTERRUPTED
from tailrace.bench.stress import page
from tailrace.bench.stress.checks import Outcome
from tailrace.bench.stress.deployment import at_url, find_tool
from tailrace.bench.stress.stages import Stages, Tools
from tailrace.bench.tables import facts, printable, show, table
from tailrace.errors import ConfigError
from tailrace.version import __version__

logger = logging.getLogger(__name__)


def run_stress(options: Stress) -> int:
    check_outputs({"--report_json": options.report_json, "--report_html": options.report_html})
    if options.url is not None:
        at_url(options, options.url)
    tools, folder = _find_tools(options), Path(tempfile.mkdtemp(prefix="tailrace-stress-"))
    outcome = Outcome(version=__version__, model=printable(options.model), load=options.load, mix=options.mix)
    try:
        uvloop.run(_until_sigterm(Stages(options, tools, outcome, folder)))
        outcome.passed = all(check.result != "failed" for check in outcome.checks.values())
        code = int(not outcome.passed)
    except KeyboardInterrupt:
        code = INTERRUPTED
    except asyncio.CancelledError:
        code = 128 + signal.SIGTERM
    if code == 1 and any(folder.iterdir()):
        logger.warning("The logs are in %s", folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    try:
        if options.report_json:
            write_json(options.report_json, outcome)
        if options.report_html:
            write_text(options.report_html, page.render(outcome))
    finally:
        rounds: list[RenderableType] = [
            table(page.ROUND_HEADERS, page.round_rows(outcome)),
            Text(page.TIMES_NOTE),
        ]
        checks = facts((name, f"{each.result}: {each.detail}") for name, each in outcome.checks.items())
        show([*(rounds if outcome.rounds else []), checks, Text(page.verdict(outcome), "bold")])
    return code


async def _until_sigterm(stages: Stages) -> None:
    run = asyncio.create_task(stages.run())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, run.cancel)
    await run


def _find_tools(options: Stress) -> Tools:
    aiperf = find_tool("aiperf", options.aiperf) if options.load == "aiperf" else None
    lm_eval = find_tool("lm_eval", options.lm_eval) if options.lm_eval_task else None
    if not (aiperf or lm_eval):
        return Tools(None, None, None)
    from tailrace.checkpoint import resolve_tokenizer

    if not isinstance(folder := resolve_tokenizer(options.tokenizer or options.model), Path):
        raise ConfigError(
            "aiperf and lm-eval cannot read a GGUF file's tokenizer. Name one with --tokenizer."
        )
    return Tools(aiperf, lm_eval, folder.absolute())
