"""The request fields that both generation routes have."""

from typing import Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.sampling_fields import SamplingFields
from tailrace.types import require_neutral


class StreamOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class CommonFields(SamplingFields):
    def __init__(self, fields: JsonFields, vocab_size: int, **settings: Any) -> None:
        super().__init__(fields, vocab_size, **settings)
        self.stream: bool = fields.take("stream", bool, False)
        self.stream_options: StreamOptions = fields.take("stream_options", StreamOptions, StreamOptions())
        require_neutral("stream_options.include_obfuscation", self.stream_options.include_obfuscation, False)
        if self.stream and self.params.prompt_logprobs is not None:
            raise InvalidRequestError("'prompt_logprobs' cannot be used with 'stream'.", "prompt_logprobs")
