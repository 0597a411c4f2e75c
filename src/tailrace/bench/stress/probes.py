"""Requests whose answers under load must have the bits that they had on the idle server."""

import asyncio
import itertools
import random
import secrets
from contextlib import suppress
from typing import Any

import msgspec

from tailrace.bench.errors import RefusedError, RequestFailedError, StageError
from tailrace.bench.stress.http_client import HttpClient
from tailrace.bench.stress.requests import words

_PAUSE_SECONDS = 2.0
_NEW_TOKENS = 16
# Within a block of the KV cache, and over several.
_PROMPT_WORDS = (5, 70, 150)


class _Choice(msgspec.Struct):
    text: str
    logprobs: dict[str, Any]


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Probes:
    def __init__(self, client: HttpClient, has_salts: bool) -> None:
        """If the server `has_salts`, every other probe goes round its prefix cache."""
        self.asked = 0
        self.faults: list[str] = []
        self._client, self._has_salts = client, has_salts
        self._prompts = [words(random.Random(count), count) for count in _PROMPT_WORDS]
        self._idle: list[list[_Choice]] = []

    async def learn(self) -> None:
        try:
            self._idle = [await self._ask(prompt, is_salted=False) for prompt in self._prompts]
        except (RequestFailedError, RefusedError) as error:
            raise StageError(
                f"A probe failed on the idle server. {error} --no_probes leaves them out."
            ) from None

    async def keep_asking(self) -> None:
        for turn in itertools.count():
            await self._compare(turn % len(self._prompts), is_salted=turn % 2 == 0, when="under load")
            await asyncio.sleep(_PAUSE_SECONDS)

    async def ask_all(self) -> None:
        for number, is_salted in itertools.product(range(len(self._prompts)), (False, True)):
            await self._compare(number, is_salted=is_salted, when="after the load")

    async def _compare(self, number: int, *, is_salted: bool, when: str) -> None:
        with suppress(RefusedError):
            try:
                is_same = await self._ask(self._prompts[number], is_salted=is_salted) == self._idle[number]
                fault = None if is_same else "differed from its idle answer"
            except RequestFailedError as error:
                fault = f"failed ({error})"
            self.asked += 1
            if fault:
                self.faults.append(f"The probe of {_PROMPT_WORDS[number]} words {fault} {when}.")

    async def _ask(self, prompt: str, *, is_salted: bool) -> list[_Choice]:
        body = {"model": self._client.deployment.model, "prompt": prompt, "max_tokens": _NEW_TOKENS}
        body |= {"temperature": 0, "logprobs": 5, "ignore_eos": True}
        body |= {"cache_salt": secrets.token_hex(8)} if is_salted and self._has_salts else {}
        try:
            return msgspec.json.decode(
                await self._client.fetch("/v1/completions", body), type=_Completion
            ).choices
        except msgspec.MsgspecError as error:
            raise RequestFailedError(f"The reply is no completion with logprobs: {error}.") from None
