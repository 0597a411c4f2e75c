"""A generation's output as `GenerateResponse` messages."""

from collections.abc import Sequence
from typing import Any

from smg_grpc_proto.generated import trtllm_service_pb2 as proto

from tailrace.backends.interface import TokenScore
from tailrace.service import Choice, Delta, Generation


class Replies:
    def __init__(self, message: proto.GenerateRequest, generation: Generation) -> None:
        request = generation.requests[0]
        self._request_id = message.request_id
        self._params = request.params
        self._prompt = request.prompt.token_ids
        # The later choices share the first one's blocks, which is no hit in the cache.
        self._first_choice = generation.choices[0]
        self._hidden = (
            frozenset() if message.include_stop_token_in_output else request.sampling.stop_token_ids
        )
        self._counts = [0] * len(generation.choices)

    def chunk(self, delta: Delta) -> bytes | None:
        self._counts[delta.index] += len(delta.token_ids)
        if not (tokens := self._shown(delta.token_ids)):
            return None
        response = proto.GenerateResponse(request_id=self._request_id)
        chunk = response.chunk
        chunk.token_ids.extend(tokens)
        chunk.prompt_tokens = len(self._prompt)
        chunk.sequence_index = delta.index
        chunk.completion_tokens = self._counts[delta.index]
        chunk.cached_tokens = self._first_choice.cached_tokens
        if delta.scores:
            _add_logprobs(chunk.logprobs, tokens, delta.scores, self._params.logprobs)
        data: bytes = response.SerializeToString()
        return data

    def complete(self, choice: Choice) -> bytes:
        response = proto.GenerateResponse(request_id=self._request_id)
        complete, tokens = response.complete, self._shown(choice.token_ids)
        complete.output_token_ids.extend(tokens)
        complete.sequence_index = choice.number
        complete.finish_reason = choice.finish_reason or ""
        if isinstance(choice.stop_reason, str):
            complete.matched_stop_str = choice.stop_reason
        elif choice.stop_reason is not None:
            complete.matched_token_id = choice.stop_reason
        complete.prompt_tokens = len(self._prompt)
        complete.completion_tokens = len(choice.token_ids)
        complete.cached_tokens = self._first_choice.cached_tokens
        _add_logprobs(complete.logprobs, tokens, choice.scores, self._params.logprobs)
        if choice.prompt_scores:
            _add_logprobs(
                complete.prompt_logprobs, self._prompt[1:], choice.prompt_scores, self._params.prompt_logprobs
            )
        data: bytes = response.SerializeToString()
        return data

    def _shown(self, tokens: Sequence[int]) -> Sequence[int]:
        """A stop token can only be the last."""
        return tokens[:-1] if tokens and tokens[-1] in self._hidden else tokens


def _add_logprobs(entries: Any, tokens: Sequence[int], scores: Sequence[TokenScore], top: int | None) -> None:
    for token, score in zip(tokens, scores, strict=False):
        likeliest = entries.add(token_id=token, logprob=score.logprob).top_logprobs
        for other, logprob in zip(score.top_ids[:top], score.top_logprobs, strict=False):
            likeliest.add(token_id=other, logprob=logprob)
