"""One Lark grammar for a whole output: free reasoning, then a call or the final message.

It stops short of `<|call|>` and `<|return|>`. They end the sequence, so a turn has one call at most.
"""

import json

from tailrace.text.grammar import lark_of, quoted
from tailrace.text.harmony.tokens import CHANNEL, CONSTRAIN, END, MESSAGE, NAMESPACE, START, Harmony, Opening
from tailrace.text.tools.constraint import AllowedCalls, arguments_schema
from tailrace.types import GuidedDecodingParams


def harmony_grammar(
    harmony: Harmony,
    opening: Opening,
    calls: AllowedCalls | None,
    answer: GuidedDecodingParams | None,
    splits_reasoning: bool,
) -> str:
    start, channel, constrain, message, end = (
        f"<[{harmony.ids[marker]}]>" for marker in (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    )
    must_call = calls is not None and calls.required
    rules = [
        f'next: {end} {start} "assistant"',
        f'body: (" json" | " "? {constrain} ("json" | "JSON"))? {message}',
        "answer: TEXT?" if answer is None else f"answer: %lark {{\n{lark_of(answer)}\n}}",
    ]
    # Whatever reaches the content must meet the constraint, and a required call comes with no content.
    is_content_free = answer is None and not must_call
    asides = ['"analysis"'] if splits_reasoning or is_content_free else []
    asides += ['"commentary"'] if is_content_free and calls else []
    endings = [] if must_call else [f'{channel} "final" body answer']
    if calls:
        rules.append(f'call_channel: {channel} ("commentary" | "analysis")')
        for number, tool in enumerate(calls.tools):
            recipient = quoted(f" to={NAMESPACE}{tool.name}")
            rules.append(f"arguments_{number}: %json {json.dumps(arguments_schema(tool, must_call))}")
            endings.append(f"({recipient} call_channel | call_channel {recipient}) body arguments_{number}")
    lead = f"({channel} ({' | '.join(asides)}) {message} TEXT? next)*" if asides else ""
    rules.append(f"turn: {lead} ({' | '.join(endings)})")
    first = {
        "message": f'{start} "assistant" turn',
        "header": "turn",
        "analysis": "TEXT? next turn" if asides else "next turn",
        "final": "next turn" if must_call else "answer",
    }[opening]
    return "\n".join(["%llguidance {}", f"start: {first}", *rules, "TEXT: /(?s:.+)/\n"])
