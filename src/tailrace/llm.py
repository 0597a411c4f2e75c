"""The Python API."""

import itertools
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from typing import Any, Self

import msgspec
import numpy as np

from tailrace.backends.interface import TokenScore
from tailrace.config import LlmArgs
from tailrace.errors import InvalidRequestError, OverloadedError
from tailrace.ops.interface import Floats
from tailrace.service import (
    ChatRequest,
    Delta,
    EncoderInput,
    Encodings,
    Generation,
    ModelService,
    OutputParser,
    PreparedChat,
    Prompt,
    Reader,
)
from tailrace.service.images.sources import multi_modal_sources
from tailrace.text import Tokenizer
from tailrace.text.output_parser import message_of
from tailrace.text.tools.definitions import read_tool_choice, read_tools
from tailrace.types import CompletionOutput, Logprob, LoRARequest, SamplingParams, invalid

PromptInput = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`. A dict may add `multi_modal_data`."""
Conversation = Sequence[Mapping[str, Any]]
LoraRequests = LoRARequest | Sequence[LoRARequest | None] | None
"""One for all prompts, or one for each."""

# A finalizer may run while its thread holds a lock that the engine needs, so it cannot wait for ever.
_WAIT_WHEN_DROPPED_SECONDS = 1.0
# Other callers may fill the queue, and nothing tells us when their requests end.
_RETRY_FULL_QUEUE_SECONDS = 0.05
_ENCODED_TOGETHER = 256

_request_ids = itertools.count()


class RequestOutput:
    """One prompt's output, and while it runs, the handle to it.

    Iterating, with `for` or `async for`, yields this same object each time that it has grown.
    """

    def __init__(self, llm: "LLM", generation: Generation) -> None:
        (request,) = generation.requests
        self.request_id = next(_request_ids)
        self.prompt = request.prompt.text
        self.prompt_token_ids = list(request.prompt.token_ids)
        self.truncated_tokens = request.truncated_tokens
        self._outputs = [CompletionOutput(index) for index in range(request.params.n)]
        self._llm: LLM | None = llm
        """Keeps the engine running for us, even if the caller has let go of the LLM."""
        self._generation = generation
        self._reader = Reader(generation)
        self._lock = threading.Lock()
        self._yielded: list[tuple[int, int]] | None = None
        """Each output's text length and token count at the latest turn of the iteration."""
        self._yielded_the_end = False
        self._is_iterating = False
        self._new_parser: Callable[[], OutputParser] = OutputParser
        self._messages: list[dict[str, Any]] | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Each choice as an assistant's message, with a chat's reasoning and calls split out. Waits."""
        if self._messages is None:
            pairs = zip(self._generation.choices, self.result().outputs, strict=True)
            parsers = [(self._new_parser().watching(choice.markers), each.text) for choice, each in pairs]
            self._messages = [message_of(parser.feed(text) + parser.finish()) for parser, text in parsers]
        return self._messages

    @property
    def outputs(self) -> list[CompletionOutput]:
        self._catch_up_unless_iterating()
        return self._outputs

    @property
    def finished(self) -> bool:
        if self._generation.error is not None:
            return True
        self._catch_up_unless_iterating()
        return self._reader.done

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that came from the prefix cache."""
        return self._generation.cached_tokens

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the end. After a `TimeoutError` the request runs on."""
        self._check_process()
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._reader.done:
            if not self._reader.wait(None if deadline is None else max(0, deadline - time.monotonic())):
                raise TimeoutError(f"Request {self.request_id} did not finish within {timeout} s.")
            self._catch_up()
        return self

    async def aresult(self) -> Self:
        self._check_process()
        while not self._reader.done:
            await self._reader.wait_async()
            self._catch_up()
        return self

    def abort(self) -> None:
        """Keeps the output so far. Open choices finish as `cancelled`."""
        if (llm := self._llm) is not None:
            llm._service.abort([self._generation])

    def aborted(self) -> bool:
        return any(choice.finish_reason == "cancelled" for choice in self._generation.choices)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> "_Loop":
        return _Loop(self)

    def __next__(self) -> Self:
        if self._yielded_the_end:
            raise StopIteration
        while not self._take_turn():
            self._reader.wait()
        return self

    def __aiter__(self) -> "_Loop":
        return _Loop(self)

    async def __anext__(self) -> Self:
        if self._yielded_the_end:
            raise StopAsyncIteration
        while not self._take_turn():
            await self._reader.wait_async()
        return self

    def __repr__(self) -> str:
        finished = self.finished
        return (
            f"RequestOutput(request_id={self.request_id}, prompt={self.prompt!r}, "
            f"prompt_token_ids={self.prompt_token_ids}, outputs={self._outputs}, finished={finished})"
        )

    def _check_process(self) -> None:
        if (llm := self._llm) is not None and not self._generation.finished:
            llm._service.check_process()

    def _take_turn(self) -> bool:
        """True if there is something to yield."""
        self._check_process()
        if not (self._generation.streaming or self._generation.finished):
            return False
        self._catch_up()
        if not self._reader.done and not any(output.token_ids_diff for output in self._outputs):
            return False
        self._yielded = [(len(output.text), output.length) for output in self._outputs]
        self._yielded_the_end = self._reader.done
        self._is_iterating = True
        return True

    def _catch_up_unless_iterating(self) -> None:
        """The body of a loop must see one still picture."""
        if self._generation.finished and not (self._is_iterating or self._reader.done):
            self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            try:
                deltas = self._reader.read()
            finally:
                if self._reader.done or self._generation.error is not None:
                    self._llm = None
            for output, seen in zip(self._outputs, self._yielded or (), strict=False):
                output._text_seen, output._tokens_seen = seen
            for delta in deltas:
                _extend(self._outputs[delta.index], delta)


class _Loop:
    """Lives as long as one `for` or `async for`, so that leaving it early lets the output move on."""

    def __init__(self, output: RequestOutput) -> None:
        self._output = output

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> RequestOutput:
        return next(self._output)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        return await anext(self._output)

    def __del__(self) -> None:
        self._output._is_iterating = False


class LLM:
    """A model and its engine. `options` are the keys of `tailrace serve`'s YAML file."""

    def __init__(
        self, model: str | PathLike[str], tokenizer: str | PathLike[str] | None = None, **options: Any
    ):
        # Unlike the server, this is greedy by default, whatever generation_config.json says.
        self.args = LlmArgs.parse(
            {"generation_config": "trtllm", **options, "model": model, "tokenizer": tokenizer}
        )
        self._service = ModelService(self.args)
        self.args = msgspec.structs.replace(self._service.args, device=self._service.info.device)
        # The engine's thread holds the service but not this object, which can therefore be collected.
        weakref.finalize(self, self._service.shutdown, _WAIT_WHEN_DROPPED_SECONDS).atexit = False

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._service.tokenizer

    def generate(
        self,
        inputs: PromptInput | Iterable[PromptInput],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoraRequests = None,
        *,
        cache_salt: str | None = None,
    ) -> Any:
        """A `RequestOutput` for one prompt, or a list of them, in order, for any number of prompts."""
        items, is_batch = _as_batch(inputs)
        outputs = self._run(items, self._prompt, sampling_params, lora_request, cache_salt, use_tqdm)
        return outputs if is_batch else outputs[0]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        lora_request: LoraRequests = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> Any:
        """As `generate`, for one conversation or a list of them. The template adds the special tokens."""
        if not isinstance(messages, list | tuple):
            raise invalid("messages", "a list of messages, or a list of such lists", messages)

        if not isinstance(parallel_tool_calls, bool):
            raise invalid("parallel_tool_calls", "true or false", parallel_tool_calls)
        prepared: list[PreparedChat] = []

        def make_prompt(conversation: Conversation, params: SamplingParams) -> PreparedChat:
            chat = ChatRequest(
                messages=conversation,
                tools=read_tools(() if tools is None else tools),
                tool_choice=read_tool_choice(tool_choice),
                parallel_tool_calls=parallel_tool_calls,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                documents=documents,
                chat_template_kwargs=chat_template_kwargs,
            )
            prepared.append(self._service.chat.prepare(chat, params))
            return prepared[-1]

        is_batch = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations = list(messages) if is_batch else [messages]
        outputs = self._run(conversations, make_prompt, sampling_params, lora_request, cache_salt, use_tqdm)
        for output, each in zip(outputs, prepared, strict=True):
            output._new_parser = each.new_parser
        return outputs if is_batch else outputs[0]

    def generate_async(
        self,
        inputs: PromptInput,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
        *,
        streaming: bool = False,
        cache_salt: str | None = None,
    ) -> RequestOutput:
        """Queues one prompt and returns at once. Raises `OverloadedError` if the queue is full."""
        generation = self._prepare(inputs, self._prompt, sampling_params, lora_request, cache_salt, streaming)
        try:
            self._service.submit([generation])
        except OverloadedError:
            self._service.abort([generation])  # Or it would count as a user of its adapter.
            raise
        return RequestOutput(self, generation)

    def embed(
        self, inputs: PromptInput | Iterable[PromptInput], *, truncate_prompt_tokens: int | None = None
    ) -> Floats:
        """A vector for one text or list of token ids, or a row for each of any number."""
        items, is_batch = _as_batch(inputs)
        texts = self._service.encoder.texts(map(_unwrap_array, items), "inputs", truncate_prompt_tokens)
        vectors = self._encode(texts)
        return vectors if is_batch else vectors[0]

    def score(
        self, query: str, documents: Iterable[str], *, truncate_prompt_tokens: int | None = None
    ) -> Floats:
        """How well each document answers the query, in the documents' order."""
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise invalid("documents", "a list of strings", documents)
        return self._encode(self._service.encoder.pairs(query, documents, truncate_prompt_tokens))[:, 0]

    def shutdown(self) -> None:
        """Frees the model. Requests that are still open fail with `UnavailableError`."""
        self._service.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _encode(self, inputs: list[EncoderInput]) -> Floats:
        size = min(_ENCODED_TOGETHER, self._service.capacity)
        groups = [Encodings(inputs[start : start + size]) for start in range(0, len(inputs), size)]
        try:
            for position in self._as_finished(groups):
                Reader(groups[position]).read()  # Raises its error.
        except BaseException:
            self._service.abort(groups)
            raise
        none = np.empty((0, self._service.info.encoding_size), np.float32)
        return np.concatenate([none, *(group.values() for group in groups)])

    def _prompt(self, item: Any, params: SamplingParams) -> Prompt:
        prompts, images = self._service.prompts, []
        if isinstance(item, Mapping):
            if item.keys() - {"multi_modal_data"} not in ({"prompt"}, {"prompt_token_ids"}):
                keys = "'prompt' or 'prompt_token_ids', and at most 'multi_modal_data' beside it"
                raise invalid("inputs", f"a dict with the key {keys}", list(item))
            images = prompts.read_images(
                multi_modal_sources(item.get("multi_modal_data")), "multi_modal_data"
            )
            if "prompt_token_ids" in item:
                return prompts.from_ids(_unwrap_array(item["prompt_token_ids"]), images=images)
            item = item["prompt"]
        if isinstance(item, str):
            return prompts.from_text(item, params.add_special_tokens, images=images)
        return prompts.from_ids(_unwrap_array(item), images=images)

    def _prepare(
        self,
        item: Any,
        make_prompt: Callable[[Any, SamplingParams], Prompt | PreparedChat],
        params: object,
        lora: object,
        cache_salt: str | None,
        streaming: bool = False,
    ) -> Generation:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise invalid("sampling_params", "a SamplingParams", params)
        if not isinstance(lora, LoRARequest | None):
            raise invalid("lora_request", "a LoRARequest", lora)
        prompt = make_prompt(item, params)
        if isinstance(prompt, PreparedChat):
            params = prompt.params
            prompt = prompt.prompt
        request = self._service.admission.admit(prompt, params, cache_salt)
        if request.params.n > 1 and request.sampling.temperature == 0 and not params.use_beam_search:
            raise InvalidRequestError("Greedy choices are all the same: set a temperature to use n > 1.", "n")
        self._service.check_size(request.params.n)
        generation = Generation([request], self._service.tokenizer, streaming=streaming)
        if lora is not None:
            self._service.check_health()
            self._service.adapters.attach(generation, lora)
        return generation

    def _run(
        self,
        items: list[Any],
        make_prompt: Callable[[Any, SamplingParams], Prompt | PreparedChat],
        params: SamplingParams | Sequence[SamplingParams] | None,
        lora: LoraRequests,
        cache_salt: str | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        each_params = params if isinstance(params, list | tuple) else [params] * len(items)
        if len(each_params) != len(items):
            message = f"There are {len(items)} prompts but {len(each_params)} sampling_params."
            raise InvalidRequestError(message, "sampling_params")
        each_lora = lora if isinstance(lora, list | tuple) else [lora] * len(items)
        if len(each_lora) != len(items):
            message = f"There are {len(items)} prompts but {len(each_lora)} items in lora_request."
            raise InvalidRequestError(message, "lora_request")
        outputs: list[RequestOutput] = []
        try:
            for item, own_params, own_lora in zip(items, each_params, each_lora, strict=True):
                try:
                    generation = self._prepare(item, make_prompt, own_params, own_lora, cache_salt)
                except InvalidRequestError as error:
                    if len(items) > 1:
                        error.args = (f"Prompt {len(outputs)}: {error}",)
                    raise
                outputs.append(RequestOutput(self, generation))
            with _progress_bar(len(outputs), show_progress) as advance:
                for position in self._as_finished([output._generation for output in outputs]):
                    outputs[position].result()
                    advance()
        except BaseException:
            self._service.abort(output._generation for output in outputs)
            raise
        return outputs

    def _as_finished(self, generations: Sequence[Generation]) -> Iterator[int]:
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        unqueued = deque(generations)
        for position, generation in enumerate(unqueued):
            generation.changed.waiters.append(partial(finished.put, position))
        for _ in generations:
            while True:
                self._queue_what_fits(unqueued, offline=len(generations) > 1)
                with suppress(queue.Empty):
                    position = finished.get(timeout=_RETRY_FULL_QUEUE_SECONDS if unqueued else None)
                    break
            yield position

    def _queue_what_fits(self, unqueued: deque[Generation], offline: bool) -> None:
        room = self._service.capacity - self._service.open_sequences
        batch = []
        while unqueued and (room := room - len(unqueued[0].choices)) >= 0:
            batch.append(unqueued.popleft())
        try:
            if batch:
                self._service.submit(batch, offline=offline)
        except OverloadedError:  # Another thread took the room first.
            unqueued.extendleft(reversed(batch))


def _unwrap_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_batch(inputs: Any) -> tuple[list[Any], bool]:
    inputs = _unwrap_array(inputs)
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs], False
    items = list(inputs)
    is_token_ids = bool(items) and not isinstance(_unwrap_array(items[0]), Iterable)
    return ([items], False) if is_token_ids else (items, True)


def _extend(output: CompletionOutput, delta: Delta) -> None:
    choice = delta.choice
    if delta.is_first and choice.request.params.prompt_logprobs is not None:
        scored = zip(choice.request.prompt.token_ids[1:], choice.prompt_scores or (), strict=False)
        output.prompt_logprobs = [None, *itertools.starmap(_logprobs, scored)]
    output.text += delta.text
    output.token_ids += delta.token_ids
    if choice.request.params.logprobs is not None:
        output.logprobs += map(_logprobs, delta.token_ids, delta.scores)
        # Added one by one, so that the sum does not depend on how the stream was cut.
        total = output.cumulative_logprob or 0.0
        for score in delta.scores:
            total += score.logprob
        output.cumulative_logprob = total
    if delta.finish_reason is not None:
        output.finish_reason, output.stop_reason = delta.finish_reason, choice.stop_reason


def _logprobs(token: int, score: TokenScore) -> dict[int, Logprob]:
    entries = {token: Logprob(score.logprob, score.rank)}
    for rank, (other, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True), start=1):
        entries.setdefault(other, Logprob(logprob, rank))
    return entries


@contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. Drawn on terminals and in notebooks, never into a log."""
    if not (wanted and sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = "Generating", progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False
    ) as bar:
        yield partial(bar.advance, bar.add_task("", total=total))
