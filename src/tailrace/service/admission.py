"""Validates a prompt and its sampling parameters against the model, before they reach the engine."""

import copy
import dataclasses
import hashlib
import math
import os
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, Self, cast

import msgspec

from tailrace.backends.interface import MAX_ALTERNATIVES, Image, Sampling
from tailrace.engine.constraints import Constraints
from tailrace.engine.grammars import Grammar, check_given_length
from tailrace.engine.messages import Beams
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.service.constraints import ReasoningTags as ReasoningTags
from tailrace.service.constraints import constraints_of, require_a_first_token
from tailrace.service.images.sources import after_truncation
from tailrace.service.loading import LoadedModel
from tailrace.service.prompts import Prompt
from tailrace.service.vocabulary import VocabularyIndex
from tailrace.text.grammar import lark_of
from tailrace.types import GuidedDecodingParams, SamplingParams, checked_text, checked_token_ids, invalid

MAX_CACHE_SALT_LENGTH = 1024

# Lower temperatures count as greedy: dividing by them could overflow, and would barely change the result.
_MIN_TEMPERATURE = 1e-5


@dataclasses.dataclass(kw_only=True, slots=True)
class ChatParams(SamplingParams):
    """The caller's settings, with what tools and reasoning add to them."""

    marker_ids: tuple[int, ...] = ()
    """The special tokens around tool calls and reasoning, which `skip_special_tokens` must keep."""
    holds_calls: bool = False
    """`guided_decoding` was made from the tools."""
    answer: GuidedDecodingParams | None = None
    """The caller's own constraint, which `guided_decoding` may wrap."""
    reasoning: ReasoningTags | None = None
    """None if this reply cannot have reasoning."""

    @classmethod
    def of(cls, params: SamplingParams, **changes: Any) -> Self:
        settings = {field.name: getattr(params, field.name) for field in dataclasses.fields(SamplingParams)}
        return cls(**settings | changes)


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One validated prompt, with the resolved settings for its `params.n` choices."""

    prompt: Prompt
    truncated_tokens: int
    """How many tokens `truncate_prompt_tokens` took off the front of the prompt."""
    params: SamplingParams
    max_tokens: int
    sampling: Sampling
    cache_salt: str | None
    grammar: Grammar | None = None
    constraints: Constraints | None = None
    beams: Beams | None = None
    images: list[Image] = []
    """The prompt's images. The list is cleared once the engine has them, since their tensors are large."""


class Admission:
    def __init__(self, model: LoadedModel) -> None:
        self._info = model.backend.info
        self._max_beam_width = model.args.max_beam_width
        self._tokenizer = model.tokenizer
        self._eos_token_ids = model.eos_token_ids
        self._file_defaults = model.sampling_defaults
        # Suppressed tokens become a logit bias of -inf, which every sampler already supports.
        self._suppressed = {id: -math.inf for id in model.suppressed_token_ids if id < self._info.vocab_size}
        self._vocabulary = VocabularyIndex(model, self._model_end_ids(with_the_tokenizers=True))

    def admit(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str | None = None,
        fallbacks: Mapping[str, Any] | None = None,
    ) -> Request:
        """Validates one prompt. Unset parameters come from generation_config.json, then from `fallbacks`."""
        return self.admit_all([prompt], params, cache_salt, fallbacks)[0]

    def admit_all(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        cache_salt: str | None = None,
        fallbacks: Mapping[str, Any] | None = None,
    ) -> list[Request]:
        """Validates several prompts. They share the logit bias, grammar and bans, which can be very large."""
        params = dataclasses.replace(params)  # The copy is validated again, and the caller cannot change it.
        self._check_against_model(params)
        if cache_salt is not None and len(checked_text("cache_salt", cache_salt)) > MAX_CACHE_SALT_LENGTH:
            raise invalid("cache_salt", f"at most {MAX_CACHE_SALT_LENGTH} characters", cache_salt)
        requests: list[Request] = []
        min_tokens = params.min_tokens
        for prompt in prompts:
            if (sibling := requests[0] if requests else None) is not None:
                params = copy.copy(params)
                params.min_tokens = min_tokens  # This is the only parameter that depends on the prompt.
            requests.append(self._request(prompt, params, cache_salt, fallbacks, sibling))
        return requests

    def _request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str | None,
        fallbacks: Mapping[str, Any] | None,
        sibling: Request | None,
    ) -> Request:
        length = prompt.omitted_tokens + len(prompt.token_ids)
        kept = min(length, self._prompt_limit(params) or length)
        defaults = {**(fallbacks or {}), **self._file_defaults}
        max_tokens = self._output_limit(kept, prompt.param, params, defaults.pop("max_tokens", None))
        images = self._images(prompt, length - kept, cache_salt) if prompt.images else []
        if prompt.images:
            prompt = msgspec.structs.replace(prompt, images=())
        if kept < length:
            prompt = Prompt(prompt.token_ids[-kept:], None, prompt.param, prompt.is_chat)
        # A list takes ten times the memory, and thousands of prompts may wait.
        prompt = msgspec.structs.replace(prompt, token_ids=array("i", prompt.token_ids))
        for name, value in defaults.items():
            if getattr(params, name) is None and (name == "min_tokens" or not params.use_beam_search):
                setattr(params, name, value)
        grammar = self._grammar(params) if sibling is None else sibling.grammar
        params.min_tokens = 0 if grammar else min(params.min_tokens or 0, max_tokens)
        sampling = self._sampling(prompt, params, sibling)
        reasoning = params.reasoning if isinstance(params, ChatParams) else None
        constraints = sibling.constraints if sibling else constraints_of(params, reasoning, self._vocabulary)
        if constraints is not None and (sibling is None or params.min_tokens):
            too_early = sampling.stop_token_ids if params.min_tokens else ()
            require_a_first_token(params, constraints, grammar, {*self._suppressed, *too_early})
        return Request(
            prompt=prompt,
            truncated_tokens=length - kept,
            params=params,
            max_tokens=max_tokens,
            sampling=sampling,
            cache_salt=cache_salt,
            grammar=grammar,
            constraints=constraints,
            beams=self._beams(params, sampling) if params.use_beam_search and max_tokens else None,
            images=images,
        )

    def _beams(self, params: SamplingParams, sampling: Sampling) -> Beams:
        width, param = params.best_of or params.n, "best_of" if params.best_of else "n"
        if not self._info.reuses_blocks:
            message = "'use_beam_search' needs a KV cache that beams can share, and this model has none."
            raise InvalidRequestError(message, "use_beam_search")
        if width > self._max_beam_width:
            raise invalid(param, f"at most max_beam_width ({self._max_beam_width}) in a beam search", width)
        excluded = len(sampling.stop_token_ids.union(self._suppressed))
        if width + excluded > (most := min(MAX_ALTERNATIVES, self._info.vocab_size)):
            bans = f", with the model's {len(self._suppressed)} suppressed tokens" if self._suppressed else ""
            raise InvalidRequestError(
                f"The beams and the stop token ids may be {most} together{bans}.", param
            )
        return Beams(
            width=width,
            length_penalty=1.0 if params.length_penalty is None else params.length_penalty,
            early_stopping="never" if params.early_stopping in (2, "never") else bool(params.early_stopping),
        )

    def _images(self, prompt: Prompt, dropped: int, cache_salt: str | None) -> list[Image]:
        images = after_truncation(prompt.images, dropped)
        span = max((image.rows[-1] + 1 - image.rows[0] for image in images), default=0)
        if self._info.keeps_images_whole and span > self._info.max_num_tokens:
            raise InvalidRequestError(
                f"An image takes {span} tokens, which this model must read in one step, but "
                f"max_num_tokens is {self._info.max_num_tokens}.",
                prompt.param,
            )
        if cache_salt is None:
            return images
        # The encoder cache is salted too, or a fast reply would reveal that another tenant sent the image.
        salt = cache_salt.encode(errors="surrogatepass")
        return [
            msgspec.structs.replace(image, key=hashlib.sha256(image.key + salt).digest()) for image in images
        ]

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        if params.guided_decoding is None:
            return None
        if not (isinstance(params, ChatParams) and params.holds_calls):
            return self._compile(params.guided_decoding)
        if params.answer is not None:
            self._compile(params.answer)  # Compiled alone first, so that a later error is the tools'.
        try:
            return self._compile(params.guided_decoding)
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error).replace("guided_decoding", "tools", 1), "tools") from None

    def _compile(self, guided: GuidedDecodingParams) -> Grammar:
        check_given_length(guided)
        source = lark_of(guided)
        if self._tokenizer is None or not self._model_end_ids(with_the_tokenizers=True):
            cause = "skip_tokenizer_init is set" if self._tokenizer is None else "the model has none"
            message = f"'guided_decoding' needs a tokenizer and an end-of-sequence token, but {cause}."
            raise InvalidRequestError(message, "guided_decoding")
        return self._vocabulary.grammars.compile(source)

    def _check_against_model(self, params: SamplingParams) -> None:
        id_fields = {
            "stop_token_ids": params.stop_token_ids or (),
            "logit_bias": (params.logit_bias or {}).keys(),
            "end_id": () if params.end_id is None else (params.end_id,),
            "pad_id": () if params.pad_id is None else (params.pad_id,),
        }
        for name, ids in id_fields.items():
            checked_token_ids(name, ids, self._info.vocab_size)
        if params.bad and self._tokenizer is None:
            raise InvalidRequestError("'bad' needs a tokenizer, but skip_tokenizer_init is set.", "bad")
        if params.stop and (self._tokenizer is None or not params.detokenize):
            cause = "skip_tokenizer_init is set" if self._tokenizer is None else "'detokenize' is false"
            raise InvalidRequestError(f"'stop' needs the output as text, but {cause}.", "stop")

    def _prompt_limit(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        # If the output leaves no room at all, `_output_limit` reports that for the whole prompt.
        return max(0, self._info.max_seq_len - _output_needed(params))

    def _output_limit(
        self, length: int, prompt_param: str, params: SamplingParams, default: int | None
    ) -> int:
        """Returns `max_tokens`. An explicit value must fit the context, and a default is clamped to it."""
        context = self._info.max_seq_len
        needed = _output_needed(params)
        if length + needed > context:
            limit_param = "min_tokens" if params.max_tokens is None else "max_tokens"
            raise ContextLengthError(
                f"This model's maximum context length is {context} tokens, but the request needs "
                f"{length + needed}: {length} in the prompt and {needed} for the output.",
                prompt_param if length >= context else limit_param,
            )
        if params.max_tokens is not None:
            return params.max_tokens
        return max(needed, min(default or context, context - length))

    def _sampling(self, prompt: Prompt, params: SamplingParams, sibling: Request | None) -> Sampling:
        vocab_size = self._info.vocab_size
        top_k = params.top_k if params.top_k is not None and 0 < params.top_k < vocab_size else 0
        top_p = 1.0 if params.top_p is None else params.top_p
        temperature = params.temperature
        if temperature is None:
            temperature = float(any(cut is not None for cut in (params.top_k, params.top_p, params.min_p)))
        # The top token has at least 1 / vocab_size of the probability, so a smaller top-p keeps only it.
        is_greedy = temperature < _MIN_TEMPERATURE or top_k == 1 or top_p * vocab_size <= 1

        if sibling is not None and sibling.prompt.is_chat == prompt.is_chat:
            stop_token_ids = sibling.sampling.stop_token_ids
        else:
            stop_token_ids = frozenset((*self._end_ids(prompt, params), *(params.stop_token_ids or ())))
        if params.min_tokens and len(stop_token_ids.union(self._suppressed)) == vocab_size:
            message = "'stop_token_ids' leaves no token to generate before 'min_tokens'."
            raise InvalidRequestError(message, "stop_token_ids")
        return Sampling(
            temperature=0.0 if is_greedy else temperature,
            top_k=0 if is_greedy else top_k,
            top_p=1.0 if is_greedy else top_p,
            min_p=0.0 if is_greedy else params.min_p or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            logit_bias=self._logit_bias(params) if sibling is None else sibling.sampling.logit_bias,
            seed=int.from_bytes(os.urandom(8)) if params.seed is None else params.seed % 2**64,
            min_tokens=params.min_tokens or 0,
            stop_token_ids=stop_token_ids,
            logprobs=params.logprobs and min(params.logprobs, vocab_size),
            prompt_logprobs=params.prompt_logprobs and min(params.prompt_logprobs, vocab_size),
        )

    def _logit_bias(self, params: SamplingParams) -> dict[int, float]:
        """Merges the request's bias with the suppressed tokens, which win. Callers must not modify it."""
        asked = cast(dict[int, float], params.logit_bias or {})  # Validation made it a dict of ints.
        return asked | self._suppressed if asked and self._suppressed else asked or self._suppressed

    def _end_ids(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        if params.ignore_eos:
            return []
        if params.end_id is not None:
            return [params.end_id]
        return self._model_end_ids(with_the_tokenizers=prompt.is_chat or params.guided_decoding is not None)

    def _model_end_ids(self, with_the_tokenizers: bool) -> list[int]:
        ids = list(self._eos_token_ids)
        # Chat models end a turn with the tokenizer's EOS, which their configs often leave out.
        if self._tokenizer is not None and (with_the_tokenizers or not ids):
            ids += [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]
        # An id beyond the vocabulary can never be sampled, and must not index the logits.
        return [token for token in dict.fromkeys(ids) if token < self._info.vocab_size]


def _output_needed(params: SamplingParams) -> int:
    return params.max_tokens if params.max_tokens is not None else params.min_tokens or 1
