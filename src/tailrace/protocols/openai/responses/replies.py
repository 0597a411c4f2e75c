"""A response, whole or as events. One pass over the parts makes both, so they always agree."""

import itertools
import os
import time
from collections.abc import Iterator

import msgspec

from tailrace.errors import TailraceError
from tailrace.memory import budget
from tailrace.protocols.conversation import Json
from tailrace.protocols.http import named_event
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.openai.errors import error_body
from tailrace.protocols.openai.responses.items import add_items
from tailrace.protocols.openai.responses.output import Output
from tailrace.protocols.openai.responses.requests import ResponseRequest
from tailrace.protocols.openai.responses.store import ResponseStore, Stored
from tailrace.protocols.turn import TurnReply, field_names
from tailrace.service import ModelService


class ResponseReply(TurnReply):
    def __init__(self, store: ResponseStore, service: ModelService, model: str, fields: JsonFields) -> None:
        with budget.reserve() as memory:
            self._asked = asked = ResponseRequest(service, fields, store, memory)
            with field_names(asked.names):
                super().__init__(
                    service, asked.chat, asked.params, stream=asked.stream, cache_salt=asked.cache_salt
                )
        self.generation.kept_bytes = 2 * asked.recalled_bytes  # As for a body.
        self._store = store
        self._id = f"resp_{os.urandom(16).hex()}"
        self._output = Output(self._id, asked.tools, asked.packs_reasoning)
        self._sequence_numbers = itertools.count()
        self._has_started = False
        params = self.request.params
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            "temperature": params.temperature,
            "top_p": 1.0 if params.top_p is None else params.top_p,
            "background": False,
            "truncation": "disabled",
            **asked.echo,
        }
        if self._response["store"]:
            store.check_fits(self._as_stored())

    def whole(self) -> Iterator[bytes]:
        self._advance()
        yield msgspec.json.encode(self._response)

    def waiting_events(self) -> bytes:
        stages = ["in_progress"] if self._has_started else ["created", "in_progress"]
        self._has_started = True
        return self._encode(list(map(self._stage_event, stages)))

    def events(self) -> Iterator[bytes]:
        yield self._encode(self._advance())

    def error_events(self, error: TailraceError) -> bytes:
        """OpenAI's packages raise an event that has `error`, while Codex reads `response.failed`."""
        body = error_body(error)
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._encode([{**body["error"], "type": "error", **body}, self._stage_event("failed")])

    def _advance(self) -> list[Json]:
        events = [event for part in self.read_parts() for event in self._output.add(part)]
        if self.finish_reason is not None:
            status = "completed" if self.finish_reason == "stop" else "incomplete"
            events += self._output.close(status)
            self._finish(status)
            events.append(self._stage_event(status))
        return events

    def _finish(self, status: str) -> None:
        self._response |= {"status": status, "usage": self._usage()}
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._response["store"] and self.finish_reason != "cancelled":
            conversation = self._asked.conversation
            conversation.add_text("assistant", "")  # A turn was taken, even if nothing was said.
            add_items(conversation, self._output.items, self._store)
            # If the output alone has made it too large, the client still gets it, and is told so.
            self._response["store"] = self._store.put(self._id, self._as_stored())

    def _as_stored(self) -> Stored:
        return Stored(msgspec.json.encode(self._response), msgspec.json.encode(self._asked.conversation))

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.reader.tokens_read,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.reader.tokens_read,
        }

    def _stage_event(self, stage: str) -> Json:
        return {"type": f"response.{stage}", "response": self._response}

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(
            named_event(each | {"sequence_number": next(self._sequence_numbers)}) for each in events
        )
