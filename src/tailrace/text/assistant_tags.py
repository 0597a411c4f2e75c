"""The control tokens that a message's own text may hold: the tags that an assistant writes within its turn.

Clients send past reasoning and calls back as content, which templates split at these tags, and system prompts
show the model how to write them. No message may hold a token that opens or ends a turn or a tool's result.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.text.control_tokens import unmarked, with_marks
from tailrace.text.messages import prepare_messages
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.formats import FORMATS

_ROLES = ("assistant", "system", "developer")
_CALL_MARKERS = frozenset(marker for each in FORMATS.values() for marker in each.markers)
_REASONING = re.compile("think|thought", re.IGNORECASE)
_PROBES = (("system", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool"))


def find_assistant_tags(tokenizer: Tokenizer) -> list[str]:
    control, mention = tokenizer.control_tokens, tokenizer.templates.mention
    splits = tokenizer.templates.separators()
    tags = {each for each in control.spellings if _REASONING.search(each)}
    tags |= control.spellings & (_CALL_MARKERS | splits)
    # Such as the `<arg_key>` in a GLM's calls. They are not special, so replies have them as text.
    others = {each for each in control.not_special - tags if mention(each) and each[1:2] not in "|｜"}
    turns = _plain_turns(tokenizer) if others else ""
    return sorted(tags | {each for each in others if each not in turns})


def mark_assistant_tags(messages: Sequence[Mapping[str, Any]], tags: Sequence[str]) -> list[dict[str, Any]]:
    prepared = prepare_messages(messages)
    for message in prepared:
        if message["role"] in _ROLES and "content" in message:
            message["content"] = with_marks(message["content"], tags)
    return prepared


def _plain_turns(tokenizer: Tokenizer) -> str:
    """What the template writes around messages of each role."""
    text = ""
    for roles in _PROBES:
        with suppress(InvalidRequestError):
            messages = [{"role": role, "content": "Hello"} for role in roles]
            text += unmarked(tokenizer.render_chat(messages, tokenizer.control_tokens))
    return text
