"""What the sub-commands of `tailrace bench` share: the model, its flags, and kinds of option."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tailrace.aliases import BENCH_FLAG_ALIASES
from tailrace.cli.flags import MODEL_FLAGS, Flag, gather
from tailrace.cli.values import Values
from tailrace.config import LlmArgs

if TYPE_CHECKING:
    from tailrace.text import Tokenizer

# Not the server's variable, or its key would go to whichever server is measured.
API_KEY_VARIABLE = "TAILRACE_BENCH_API_KEY"
FILE = click.Path(path_type=Path, readable=False)
ENGINE_DEFAULTS = {"generation_config": "trtllm"}

_ENGINE_FLAGS = (
    # Datasets hold no conversations, and the beam width has another meaning here.
    *(flag for flag in MODEL_FLAGS if flag.key not in ("chat_template", "max_beam_width")),
    Flag(
        "max_beam_width",
        "Above 1, makes each request a beam search of this width. By default there is none.",
        shows_default=False,
    ),
    Flag(
        "scheduler_policy",
        "Whether a running request may be preempted.",
        "scheduler_config.capacity_scheduler_policy",
    ),
)
ENGINE_FLAGS = tuple(
    flag._replace(names=f"{flag.names} {BENCH_FLAG_ALIASES.get(flag.key, '')}") for flag in _ENGINE_FLAGS
)


class Model(NamedTuple):
    """The options before the sub-command."""

    given_name: str | None
    path: str | None
    revision: str | None

    @property
    def name(self) -> str:
        if not self.given_name:
            raise click.UsageError("--model is missing. It goes first: tailrace bench -m MODEL COMMAND.")
        return self.given_name

    def args(self, flags: Sequence[Flag], given: Mapping[str, Any], defaults: Values) -> LlmArgs:
        name = self.name
        if self.revision and given.get("revision") not in (None, self.revision):
            raise click.UsageError("--revision is given twice, with different values.")
        given = {**given, "model": self.path or name, "revision": given.get("revision") or self.revision}
        return gather(LlmArgs, flags, given, ENGINE_DEFAULTS | defaults)

    def load_tokenizer(self) -> "Tokenizer":
        source = self.path or self.name

        from tailrace.checkpoint import resolve_tokenizer
        from tailrace.text import Tokenizer

        origin = resolve_tokenizer(source, self.revision)
        return Tokenizer.load(origin) if isinstance(origin, Path) else Tokenizer.from_gguf(origin)


class Whole(click.types.IntParamType):
    """A whole number from `least` up. Unlike click's ranges, it keeps its bounds out of the help."""

    name = "n"

    def __init__(self, least: int) -> None:
        self._range = click.IntRange(least, 2**24)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return int(self._range.convert(super().convert(value, param, ctx), param, ctx))


class Positive(click.types.FloatParamType):
    """click's own ranges let NaN through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not 0 < (number := float(super().convert(value, param, ctx))) < math.inf:
            self.fail(f"{value} is not a finite number above 0.", param, ctx)
        return number


def refused(name: str, reason: str, *, unless: str | None = None, nargs: int = 1) -> click.Option:
    """A flag of trtllm-bench's that we lack. `unless` is a value that turns its feature off."""

    def refuse(_context: click.Context, _option: click.Parameter, value: object) -> None:
        if value not in (None, False, (), unless):
            raise click.UsageError(f"{name} is not supported: {reason}.")

    shape: dict[str, Any] = {"nargs": nargs} if nargs else {"is_flag": True}
    return click.Option([name], hidden=True, expose_value=False, is_eager=True, callback=refuse, **shape)
