"""What a chat template can render of tool use, and the syntax in which its model calls tools."""

from typing import Literal

import msgspec

from tailrace.text.output_parser import ExpectedCalls, SplittingParser, message_of
from tailrace.text.probes import ANSWER, SCHEMA, TOOL_NAME, USER, Prober, calling, results
from tailrace.text.reasoning import AnswerFrame, ReasoningStyle
from tailrace.text.tools.derivation import ARGUMENTS, MARKUP, ArgumentForm, Deriver, described_format
from tailrace.text.tools.formats import FORMATS, HERMES, CallFormat, decoded_arguments

_SYSTEM = {"role": "system", "content": "probe_system"}


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    """What the template cannot render is rewritten into ordinary messages."""

    format: CallFormat | None
    """None if the template shows tools, but not in a way that tells how the model calls them."""
    shows_tools: bool = False
    needs_user: bool = False
    """Whether it shows tools only in a user's message, as Llama's and Mistral's do."""
    arguments: ArgumentForm | None = None
    """How the template takes a past call's arguments. None if it does not show calls."""
    ids: Literal["any", "short", "named"] = "any"
    shows_parallel_calls: bool = True
    omits_empty_content: bool = False
    """Whether a message of only calls must have no content at all, since an empty one would show."""
    shows_results: bool = False
    keeps_system_after_result: bool = True
    takes_user_after_result: bool = True


def find_dialect(
    prober: Prober,
    style: ReasoningStyle | None,
    frame: AnswerFrame,
    parser: str,
    with_tools: "Dialect | None",
) -> Dialect:
    """For a prober without tools, `with_tools` is the dialect that was found with them."""
    prompt = prober.render([USER])
    shows_tools = TOOL_NAME in prompt
    deriver = Deriver(prober, style, frame)
    derived = {form: deriver.rendered_format(form) for form in ARGUMENTS}
    form = next((form for form, each in derived.items() if each and _reads_back(each, deriver, form)), None)
    call_format = derived[form] if form else None
    # R1's template shows calls only beside null content, and then closes them wrongly, so it has no form.
    form = form or next(
        (form for form, each in ARGUMENTS.items() if "probe_value" in deriver.reply(each)), None
    )
    if parser != "auto":
        call_format = FORMATS[parser]
    elif call_format is None and with_tools and with_tools.format:
        call_format = with_tools.format
    elif call_format is None:
        call_format = described_format(prober, prompt if shows_tools else "")
    if call_format is None and not shows_tools:
        # We describe the tools and their syntax, so the history must be in that syntax too.
        call_format, form = HERMES, None

    message = calling(ARGUMENTS[form]) if form else {"role": "assistant", "content": ANSWER}
    exchange = [USER, message, *results()]
    with_result = prober.render(exchange)
    without_content = prober.render([USER, {**message, "content": None}, *results()]) if form else ""
    # Many templates print any role's name, though the model has never seen this one.
    knows_results = shows_tools or form is not None or prober.tokenizer.templates.quote("tool")
    shows_results = knows_results and "probe_result" in with_result
    ids = call_format.ids if call_format else "any"
    if deriver.has_named_ids:
        ids = "named"
    elif (
        form
        and deriver.reply(ARGUMENTS[form])
        and not deriver.reply(ARGUMENTS[form], ids=("call_of_any_length",))
    ):
        ids = "short"
    return Dialect(
        format=call_format,
        shows_tools=shows_tools,
        needs_user=TOOL_NAME not in prober.render([_SYSTEM]),
        arguments=form,
        ids=ids,
        shows_parallel_calls=not form or deriver.reply(ARGUMENTS[form], 2).count("probe_value") > 1,
        omits_empty_content="probe_value" in without_content and len(without_content) < len(with_result),
        shows_results=shows_results,
        keeps_system_after_result=not shows_results
        or "probe_system" not in prober.render([_SYSTEM, USER])
        or "probe_system" in prober.render([_SYSTEM, *exchange]),
        takes_user_after_result=not shows_results or bool(prober.render([*exchange, USER])),
    )


def _reads_back(call_format: CallFormat, deriver: Deriver, form: ArgumentForm) -> bool:
    """Checks a derived format on the template's own calls, so that none is used that would misread them."""
    samples = [ARGUMENTS[form]] + [{"probe_integer": 731, "probe_key": MARKUP}] * (form == "object")
    for arguments in samples:
        parser = SplittingParser(None, ExpectedCalls(call_format, {TOOL_NAME: SCHEMA}))
        message = message_of(parser.feed(deriver.reply(arguments)) + parser.finish())
        calls = [each["function"] for each in message.get("tool_calls", ())]
        expected = [(TOOL_NAME, arguments if form == "object" else decoded_arguments(arguments))]
        if (
            message["content"]
            or [(each["name"], decoded_arguments(each["arguments"])) for each in calls] != expected
        ):
            return False
    return True
