"""What a chat model's output is split into."""

import os

import msgspec


class Text(msgspec.Struct, frozen=True):
    """More of the answer. Never empty."""

    text: str


class Reasoning(msgspec.Struct, frozen=True):
    """More of the reasoning. Never empty. Only in Harmony may it follow another part."""

    text: str


class CallStart(msgspec.Struct, frozen=True):
    """A tool call begins. Indexes count from 0."""

    index: int
    id: str
    name: str


class CallArguments(msgspec.Struct, frozen=True):
    """More of the latest call's arguments. Never empty, and no other part comes in between.

    Joined, they are a JSON object, unless the output was cut off or an unconstrained model erred.
    """

    index: int
    text: str


Part = Text | Reasoning | CallStart | CallArguments


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"
