"""One sequence's progress through the engine."""

from tailrace.backends.interface import TokenScore
from tailrace.engine.block_pool import next_key, root_key
from tailrace.engine.messages import SequenceRequest, SequenceUpdate


class Sequence:
    """`tokens[:computed]` are in the KV cache, or will be after the step under way."""

    __slots__ = ("_keys", "blocks", "cached_tokens", "computed", "prompt_scores", "request", "slot", "tokens")

    def __init__(self, request: SequenceRequest) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.computed = 0
        self.slot = -1
        self.blocks: list[int] = []
        self.cached_tokens: int | None = None
        self.prompt_scores: list[TokenScore] = []
        self._keys = [root_key(request.cache_salt)]

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def next_to_score(self) -> int | None:
        """The position of the first prompt token that still needs its score."""
        position = len(self.prompt_scores) + 1
        asks = self.request.sampling.prompt_logprobs is not None
        return position if asks and position < len(self.request.prompt) else None

    def block_key(self, index: int, block_size: int) -> bytes:
        keys = self._keys
        while len(keys) <= index + 1:
            start = (len(keys) - 1) * block_size
            keys.append(next_key(keys[-1], self.tokens[start : start + block_size]))
        return keys[index + 1]

    def advance(self, token: int | None, score: TokenScore | None) -> SequenceUpdate:
        """Takes the next token; None ends a request that wants no tokens."""
        request = self.request
        update = SequenceUpdate(request.id, [], None if score is None else [score])
        generated = len(self.tokens) - len(request.prompt)
        if generated == 0:
            update.cached_tokens = self.cached_tokens
            if request.sampling.prompt_logprobs is not None:
                update.prompt_scores = self.prompt_scores
        if token is not None:
            self.tokens.append(token)
            update.tokens.append(token)
        if token in request.sampling.stop_token_ids:
            update.finish_reason = "stop"
        elif generated + 1 >= request.max_tokens:
            update.finish_reason = "length"
        return update
