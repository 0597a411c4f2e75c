"""Arranges a conversation's system messages and turns so that its chat template shows all of them.

Templates refuse, drop or move a system message that is not the first, and some insist that roles take turns.
"""

from collections.abc import Iterator, Sequence

import msgspec

from tailrace.text.probes import Message, Prober

INSTRUCTIONS = ("system", "developer")


class Roles(msgspec.Struct, frozen=True, kw_only=True):
    """What a template shows of a conversation. The defaults leave the messages as they are."""

    shows_system: bool = True
    shows_several_systems: bool = True
    shows_later_system: bool = True
    shows_developer: bool = True
    takes_repeated_roles: bool = True
    needs_reasoning: bool = False


def derive_roles(prober: Prober) -> Roles:
    if not prober.shows("user"):
        return Roles()  # The template needs more than a sample gives, so samples say nothing about it.

    def shows_first(*roles: str) -> bool:
        """A template may put the system prompt anywhere, such as in the last user message."""
        text = prober.render([{"role": role, "content": f"probe_{at}"} for at, role in enumerate(roles)])
        return all(f"probe_{at}" in text for at in range(len(roles)))

    def shows_later(role: str) -> bool:
        return prober.shows("system", "user", role) and prober.shows("user", "assistant", role, "user")

    return Roles(
        shows_system=shows_first("system", "user"),
        shows_several_systems=prober.shows("system", "system", "user"),
        shows_later_system=shows_later("system"),
        # Many templates print any role's name, though the model has never seen this one.
        shows_developer=prober.tokenizer.templates.quote("developer")
        and prober.shows("developer", "user")
        and prober.shows("system", "developer", "developer", "system", "user")
        and shows_later("developer"),
        takes_repeated_roles=prober.shows("user", "user", "assistant", "assistant", "user"),
        needs_reasoning=prober.needs_reasoning,
    )


def arranged(messages: Sequence[Message], roles: Roles) -> list[Message]:
    """Takes prepared messages. A system message that the template cannot show joins a neighbour's text."""
    runs: list[list[Message]] = []
    is_leading, is_moved = True, False
    for message in _results_first(messages):
        role, last = message["role"], runs[-1][0] if runs else {"role": None}
        if role == "developer" and not roles.shows_developer:
            role = "system"
        is_leading &= role in INSTRUCTIONS
        follows_moved, is_moved = is_moved, False
        if role != "system":
            is_repeated = (
                role == last["role"] and role in ("user", "assistant") and not last.get("tool_calls")
            )
            joins = is_repeated and (follows_moved or not roles.takes_repeated_roles)
        elif is_leading and roles.shows_system:
            joins = bool(runs) and not roles.shows_several_systems
        elif is_leading or not roles.shows_later_system:
            # Agents send reminders between turns. Each keeps its place, in a result or in a user's turn.
            role, is_moved, joins = "user", True, last["role"] in ("user", "tool")
        else:
            joins = False
        if role == "assistant" and roles.needs_reasoning:
            message = {"reasoning_content": ""} | message
        if joins:
            runs[-1].append(message)
        else:
            runs.append([message | {"role": role}])
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _results_first(messages: Sequence[Message]) -> Iterator[Message]:
    """Puts off what comes between calls and their results, since Gemma 4's template drops a late result."""
    held: list[Message] = []
    has_called = False
    for message in messages:
        if message["role"] == "assistant":
            yield from held
            held, has_called = [], bool(message.get("tool_calls"))
        if has_called and message["role"] not in ("assistant", "tool"):
            held.append(message)
        else:
            yield message
    yield from held


def _joined(run: list[Message]) -> Message:
    def text(key: str) -> str:
        return "\n\n".join(filter(None, (str(each.get(key, "")) for each in run)))

    keys = ("reasoning_content", "thinking", "reasoning")
    reasoning = {key: text(key) for key in keys if any(key in each for each in run)}
    calls = {"tool_calls": run[-1]["tool_calls"]} if "tool_calls" in run[-1] else {}
    return run[-1] | run[0] | calls | reasoning | {"content": text("content")}
