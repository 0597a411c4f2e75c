"""From a model's options to its weights, tokenizer and sampling defaults."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace.backends import load_backend, open_checkpoint
from tailrace.backends.devices import on_chosen_device
from tailrace.backends.fallback import with_backend_settled
from tailrace.backends.interface import Backend
from tailrace.checkpoint import Checkpoint, Settings, resolve_tokenizer
from tailrace.checkpoint.pooling import Pooling
from tailrace.config import LlmArgs
from tailrace.engine import Engine, EngineProcess, StepReport
from tailrace.errors import ConfigError
from tailrace.models.registry import has_callers_route
from tailrace.service.sampling_defaults import sampling_defaults
from tailrace.text import Tokenizer
from tailrace.text.harmony.tokens import Harmony, choose_harmony

if TYPE_CHECKING:
    from tailrace.service.images.reader import ImageReader


class LoadedModel(msgspec.Struct, frozen=True):
    backend: Backend | EngineProcess
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]
    """The checkpoint's, under the names of `SamplingParams`."""
    pooling: Pooling | None
    """Of an encoder."""
    config: Settings
    args: LlmArgs
    """With the backend settled."""
    folder: Path
    harmony: Harmony | None = None
    identity: dict[str, str] = {}
    """Only with `cache_transceiver_config`."""

    def image_reader(self) -> "ImageReader | None":
        if self.backend.info.image_token is None:
            return None
        from tailrace.service.images.reader import ImageReader

        return ImageReader(self.folder, self.args, self.backend.info)

    def start_engine(
        self,
        args: LlmArgs,
        on_report: Callable[[StepReport], None],
        on_failure: Callable[[BaseException], None],
    ) -> Engine | EngineProcess:
        if isinstance(self.backend, EngineProcess):
            return self.backend.start(on_report, on_failure)
        return Engine(self.backend, args, on_report, on_failure)


def load_model(args: LlmArgs) -> LoadedModel:
    _refuse_options_without_effect(args)
    load = _load_on_device if args.cache_transceiver_config is None else _load_with_identity
    return on_chosen_device(args, partial(load, open_checkpoint(args)))


def _load_with_identity(checkpoint: Checkpoint, args: LlmArgs) -> LoadedModel:
    from tailrace.service.identity import identity_of, refuse_what_keeps_its_blocks

    refuse_what_keeps_its_blocks(args := with_backend_settled(checkpoint, args))
    model = _load_on_device(checkpoint, args)
    try:
        return msgspec.structs.replace(model, identity=identity_of(checkpoint, model.backend.info))
    except BaseException:
        model.backend.close()
        raise


def _load_on_device(checkpoint: Checkpoint, args: LlmArgs) -> LoadedModel:
    args = with_backend_settled(checkpoint, args)
    defaults = sampling_defaults(checkpoint.generation) if args.generation_config == "auto" else {}

    def loaded(backend: Backend | EngineProcess, tokenizer: Tokenizer | None) -> LoadedModel:
        pooling = None if backend.info.task == "generate" else checkpoint.pooling
        harmony = choose_harmony(tokenizer, args.tool_parser, args.reasoning_parser) if tokenizer else None
        end_ids = checkpoint.generation.eos_token_ids
        return LoadedModel(
            backend,
            tokenizer,
            harmony.end_ids(end_ids) if harmony else end_ids,
            defaults,
            pooling,
            checkpoint.config,
            args,
            checkpoint.folder,
            harmony,
        )

    if args.skip_tokenizer_init:
        return loaded(_load_weights(checkpoint, args), None)

    origin = checkpoint.tokenizer_origin
    if args.tokenizer or args.tokenizer_revision:
        origin = resolve_tokenizer(args.tokenizer or args.model, args.tokenizer_revision)
    # The weights load without the GIL, so the tokenizer loads meanwhile at no cost.
    with ThreadPoolExecutor(1, "tailrace-tokenizer") as pool:
        tokenizer: Callable[[], Tokenizer] = partial(_load_tokenizer, origin, args)
        if args.backend != "autodeploy":  # transformers cannot be imported by two threads at once.
            tokenizer = pool.submit(tokenizer).result
        backend = _load_weights(checkpoint, args)
        try:
            return loaded(backend, tokenizer())
        except BaseException:
            backend.close()
            raise


def _load_weights(checkpoint: Checkpoint, args: LlmArgs) -> Backend | EngineProcess:
    is_apart = args.engine_process
    if has_callers_route(checkpoint.config.architecture):
        if is_apart:
            raise ConfigError(
                "The option 'engine_process' cannot be used with a route that you have registered."
            )
    elif is_apart is None:
        is_apart = args.device == "cuda"
    return EngineProcess(args) if is_apart else load_backend(checkpoint, args)


def _refuse_options_without_effect(args: LlmArgs) -> None:
    for name in ("tokenizer", "tokenizer_revision", "chat_template", "tool_parser", "reasoning_parser"):
        if args.skip_tokenizer_init and getattr(args, name) not in (None, "auto"):
            raise ConfigError(f"The option '{name}' cannot be used with 'skip_tokenizer_init'.")


def _load_tokenizer(origin: Path | Settings, args: LlmArgs) -> Tokenizer:
    if not isinstance(origin, Path):
        tokenizer = Tokenizer.from_gguf(origin, args.chat_template)
    elif args.backend == "autodeploy":
        from tailrace.text.converted import load_through_transformers

        tokenizer = load_through_transformers(origin, args.chat_template, args.trust_remote_code)
    else:
        tokenizer = Tokenizer.load(origin, args.chat_template)
    tokenizer.warm_up()
    return tokenizer
