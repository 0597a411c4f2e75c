"""Derives a model's tool call syntax from its chat template, by rendering sample calls and comparing them.

One call shows what comes before and after the arguments, and two calls show what separates them. Likewise
one argument and two.
"""

import re
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from tailrace.text.probes import (
    ANSWER,
    CALL_IDS,
    TOOL_NAME,
    Prober,
    calling,
    reasoning_switch,
    shared_prefix,
    shared_suffix,
)
from tailrace.text.reasoning import AnswerFrame, ReasoningStyle
from tailrace.text.syntax import ID, KEY, NAME, TAG, TYPE
from tailrace.text.tools.formats import FORMATS, JSON_HEAD, JSON_TYPES, CallFormat, KeyedArguments

ArgumentForm = Literal["object", "string"]

ARGUMENTS: dict[ArgumentForm, Any] = {
    "object": {"probe_key": "probe_value", "probe_next": "probe_second"},
    "string": '{"probe_key": "probe_value", "probe_next": "probe_second"}',
}
MARKUP = "a < b &&\nc"
NAMED_IDS = tuple(f"functions.{TOOL_NAME}:{index}" for index in range(2))

_SAMPLES = dict(
    zip(JSON_TYPES, ("text", 731, 7.5, True, None, ["probe_item"], {"inner": "text"}), strict=True)
)
_JSON = re.compile(rf'\{{\s*"{KEY}":\s*"probe_value",\s*"{KEY}":\s*"probe_second"\s*\}}')
_KEYED = re.compile(
    rf"{KEY}(?P<assign>[^{KEY}]*?)probe_value(?P<between>.*?){KEY}(?P=assign)probe_second", re.S
)
_SAMPLE_KEY = re.compile(f"probe_(?:key|next|{'|'.join(JSON_TYPES)})")
_SAMPLE_ID = re.compile(rf"{'|'.join(CALL_IDS)}|(?<![A-Za-z0-9])[012](?![A-Za-z0-9])")
_ID_MEMBER = re.compile(rf',\s*"\w+":\s*"?{ID}"?')
_PLAIN_TRIGGER = re.compile(r'[^\s{\["]+')

_DESCRIBED_JSON = re.compile(
    rf'(?P<trigger>{TAG.pattern})(?P<lead>\s*\[)?(?P<space>\s*)\{{+\s*"name":[^{{}}]*"(?P<key>arguments|parameters)":'
)
_DESCRIBED_LIST = re.compile(rf"(?P<trigger>{TAG.pattern})[^.<\n]{{0,40}}JSON list")
_DESCRIBED_PYTHON = re.compile(r"\[\w+\(\w+=")


class _Pieces(NamedTuple):
    """The text of one or two calls around their arguments."""

    first: str
    between: str | None
    """None if the template shows only one call in a message."""
    last: str


class Deriver:
    def __init__(self, prober: Prober, style: ReasoningStyle | None, frame: AnswerFrame) -> None:
        self._prober = prober
        self._style = style
        self._frame = frame
        # Kimi's templates write only a call's id, which contains its name.
        replies = (self.reply(each, ids=CALL_IDS) for each in ARGUMENTS.values())
        self.has_named_ids = any(CALL_IDS[0] in each and TOOL_NAME not in each for each in replies)

    def reply(
        self, arguments: Any, count: int = 1, ids: tuple[str, ...] | None = None, text: str = ""
    ) -> str:
        """Returns what a model writes for these calls after its reasoning, up to the token that ends its
        turn.
        """
        prober, frame = self._prober, self._frame
        message = calling(arguments, count, ids or (NAMED_IDS if self.has_named_ids else CALL_IDS))
        reply = prober.reply(message | {"content": text}, **reasoning_switch(False))
        if text:
            return reply.partition(text)[2]
        start, name, rest = reply.partition(TOOL_NAME)
        if self._style:
            start = start.rpartition(self._style.closer)[2]
        reply = start.lstrip("\n").removeprefix(frame.opening) + name + rest
        if (cut := prober.before_end(reply)) != reply:
            return cut
        # With no known end token, what ends an answer too is taken to end the turn.
        units, ending = prober.units(reply), prober.units(self._answer_ending)
        return "".join(units[: len(units) - shared_suffix(units, ending)])

    def rendered_format(self, form: ArgumentForm) -> CallFormat | None:
        one, two = (_with_placeholders(self.reply(ARGUMENTS[form], count)) for count in (1, 2))
        keyed = None
        if pieces := _around(_JSON, one, two):
            pieces = _Pieces(*(each and _ID_MEMBER.sub("", each) for each in pieces))  # type: ignore[arg-type]
        elif form == "object" and f"{{'{KEY}'" not in one and (pieces := _around(_KEYED, one, two)):
            keyed, pieces = self._keyed(one, pieces)
        if pieces is None or NAME not in pieces.first:
            return None
        found = self._split(pieces)
        if found is None:
            return None
        with_text = _with_placeholders(self.reply(ARGUMENTS[form], text=ANSWER))
        bridge = with_text.partition(found.trigger)[0] if found.trigger and found.trigger in with_text else ""
        return _named(replace(found, keyed=keyed, bridge="" if NAME in bridge else bridge))

    def _split(self, pieces: _Pieces) -> CallFormat | None:
        units = self._prober.units
        first = pieces.first.lstrip("\n")
        between = units(pieces.last + first if pieces.between is None else pieces.between)
        last = units(pieces.last)

        def after(trigger: str, rest: str, *, unmarked: bool) -> CallFormat | None:
            own = units(rest)
            shared = shared_suffix(own, between)
            others = between[: len(between) - shared]
            tail = shared_prefix(others, last)
            if NAME not in (head := "".join(own[len(own) - shared :])):
                return None
            return CallFormat(
                trigger=trigger,
                lead="".join(own[: len(own) - shared]),
                head=head,
                tail="".join(last[:tail]),
                separator="".join(others[tail:]),
                end="".join(last[tail:]),
                unmarked=unmarked,
            )

        opening = first.lstrip().partition(NAME)[0]
        trigger = self._tagged_trigger(opening)
        if not trigger:
            if (bare := after("", first, unmarked=True)) is None:
                return None
            # Each call may be a message of its own, whose header the prompt has begun for the first.
            if bare.separator.strip(" \n,;") and not bare.lead:
                return replace(bare, trigger=bare.separator.strip())
            if not (plain := _PLAIN_TRIGGER.match(opening)):
                return bare
            trigger = plain[0]
        return after(trigger, first.lstrip()[len(trigger) :], unmarked=False)

    def _tagged_trigger(self, opening: str) -> str:
        """The text through the first tag at which the calls differ from the end of an answer."""
        trigger = ""
        for unit in self._prober.units(opening):
            trigger += unit
            if TAG.search(unit) and not self._answer_ending.lstrip().startswith(trigger):
                return trigger
        return ""

    def _keyed(self, one: str, pieces: _Pieces) -> tuple[KeyedArguments | None, _Pieces | None]:
        """Moves the text that belongs to the first and the last argument out of the pieces."""
        units, found = self._prober.units, _KEYED.search(one)
        assert found is not None
        samples = {kind: self._after_key({f"probe_{kind}": value}) for kind, value in _SAMPLES.items()}
        assign, of_number = found["assign"], samples["integer"].partition("731")[0]
        quote = assign.removeprefix(of_number) if assign.startswith(of_number) else ""
        assign, words = assign.removesuffix(quote), list[str]()
        if assign != of_number:
            at = shared_prefix(units(assign), units(of_number))
            words = ["".join(units(samples[kind])[at : at + 1]) for kind in JSON_TYPES]
            assign = "".join([*units(assign)[:at], TYPE, *units(assign)[at + 1 :]])

        between, last = units(found["between"].removeprefix(quote)), units(pieces.last.removeprefix(quote))
        start = len(between) - shared_suffix(units(pieces.first), between)
        end = shared_prefix(between, last)
        if start <= end:
            # Any split in this range gives the same text, but a closing tag should be whole.
            start = end = next(
                (at for at in range(start, end + 1) if "".join(between[:at]).endswith(">")), start
            )
        closing, separator, prefix = (
            "".join(each) for each in (between[:end], between[end:start], between[start:])
        )
        if not (quote or closing.strip()):
            return None, None
        nested = re.escape(assign + prefix) + r"(\w+)" + re.escape(assign) + "probe_item"
        order = self.reply({"probe_next": "probe_second", "probe_key": "probe_value"})
        before, _, rest = (
            self._after_key({"probe_key": MARKUP}).removeprefix(found["assign"]).partition(MARKUP)
        )
        wrapper = before, rest.partition(closing)[0] if closing else ""
        keyed = KeyedArguments(
            opening=prefix + KEY + assign,
            closing=closing,
            separator=separator,
            quote=quote,
            wrapper=wrapper if all(wrapper) else None,
            type_words=tuple(words),
            item_key=item[1] if (item := re.match(nested, samples["array"])) else "",
            python_constants="True" in samples["boolean"],
            sorts_keys=order.find("probe_value") < order.find("probe_second"),
        )
        return keyed, _Pieces(
            pieces.first.removesuffix(prefix),
            pieces.between and pieces.between.removeprefix(quote + closing).removesuffix(prefix),
            pieces.last.removeprefix(quote + closing),
        )

    def _after_key(self, arguments: dict[str, Any]) -> str:
        return _with_placeholders(self.reply(arguments)).partition(KEY)[2]

    @property
    def _answer_ending(self) -> str:
        answer = {"role": "assistant", "content": ANSWER}
        return self._prober.after_user(answer, **reasoning_switch(False)).partition(ANSWER)[2]


def described_format(prober: Prober, prompt: str) -> CallFormat | None:
    """For a template that renders no calls: the format that its prompt describes, or its tokens imply."""
    if "<function=" in prompt and "<parameter=" in prompt:
        return FORMATS["qwen3_coder"]
    if found := _DESCRIBED_JSON.search(prompt):
        trigger, lead, space = found["trigger"], found["lead"] or "", found["space"]
        closer = f"</{trigger[1:]}"
        closing = space + closer if closer in prompt[found.end() :] else ""
        head = space + JSON_HEAD.replace("arguments", found["key"])
        if lead:
            return _json_list(trigger, lead, head, closing)
        return _named(CallFormat(trigger=trigger, head=head, tail=f"}}{closing}", separator=space + trigger))
    if found := _DESCRIBED_LIST.search(prompt):
        return _json_list(found["trigger"], "[", JSON_HEAD, "")
    tokenizer = prober.tokenizer
    mentioned = (
        each for each in FORMATS.values() if each.trigger and tokenizer.templates.mention(each.trigger)
    )
    if named := next((each for each in mentioned if not each.unmarked), None):
        return named
    if _DESCRIBED_PYTHON.search(prompt):
        return FORMATS["pythonic"]
    # Several formats may share a tag, so the vocabulary decides only for a tag that one format has.
    spellings = tokenizer.control_tokens.spellings if prompt else frozenset()
    implied = [each for each in FORMATS.values() if each.trigger in spellings]
    return implied[0] if len(implied) == 1 else None


def _json_list(trigger: str, lead: str, head: str, closing: str) -> CallFormat:
    return CallFormat(trigger=trigger, lead=lead, head=head, tail="}", separator=", ", end=f"]{closing}")


def _with_placeholders(reply: str) -> str:
    return _SAMPLE_KEY.sub(KEY, _SAMPLE_ID.sub(ID, reply.replace(TOOL_NAME, NAME)))


def _around(arguments: re.Pattern[str], one: str, two: str) -> _Pieces | None:
    if not (found := arguments.search(one)):
        return None
    pair = list(arguments.finditer(two))
    between = two[pair[0].end() : pair[1].start()] if len(pair) == 2 else None
    return _Pieces(one[: found.start()], between, one[found.end() :])


def _named(found: CallFormat) -> CallFormat:
    """Gives a format its name, if it is a named one but for whitespace and the ids of past calls."""

    def look(each: CallFormat) -> str:
        head = each.head.replace(f"[CALL_ID]{ID}", "")
        return "".join(replace(each, head=head).write([("name", '{"key": "value"}')]).split())

    named = next((each for each in FORMATS.values() if look(each) == look(found)), None)
    if named is None:
        return found
    # A template shows neither Llama's optional trigger, nor that Mistral's models write no ids.
    return named if named.unmarked or named.also else replace(found, name=named.name, ids=named.ids)
