"""The prompts that effort and later system messages give, under different chat templates."""

from types import SimpleNamespace

import pytest

from tailrace.errors import InvalidRequestError
from tailrace.memory import budget
from tailrace.protocols.anthropic import error_body
from tailrace.protocols.anthropic.requests import MessagesRequest, MessageTurn
from tailrace.protocols.openai.responses.requests import ResponsesRequest, ResponseTurn
from tailrace.protocols.openai.responses.store import ResponseStore
from tailrace.protocols.schemas import convert
from tests.text.toy_chats import chat_service

TURN = "({{ m.role }}){{ m.content }}"
TURNS = f"{{% for m in messages %}}{TURN}{{% endfor %}}"
ENDINGS = {
    "plain": "",
    "always": "<think>",
    "switch": "{{ '<think></think>' if enable_thinking is false else '<think>' }}",
    "levels": "{{ '<think></think>' if enable_thinking is false else reasoning_effort ~ '<think>' }}",
    # Like GLM-5.2's, which takes any level but one for its highest.
    "high or max": "{{ '<think></think>' if enable_thinking is false else "
    "('High' if reasoning_effort == 'high' else 'Max') ~ '<think>' }}",
    # Like Qwen3.8's, which refuses the levels that it lacks, and says nothing at its middle one.
    "no high": "{% set level = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('no') if level not in ('xhigh', 'medium', 'low') }}"
    "{{ '<think></think>' if enable_thinking is false else "
    "('Effort: ' ~ level ~ '.' if level != 'medium' else '') ~ '<think>' }}",
}
HELLO = [{"role": "user", "content": "Hello"}]


def service_of(folder, template, **options):
    chat, tokenizer = chat_service(folder, template, **options)
    return SimpleNamespace(chat=chat, tokenizer=tokenizer)


def as_response(service, **body):
    return ResponseTurn(service, convert(body, ResponsesRequest), ResponseStore(), budget.reserve())


def as_message(service, **body):
    return MessageTurn(service, convert(body, MessagesRequest))


def prompt(service, request):
    return service.chat.prepare(request.chat, request.params).prompt.text


@pytest.mark.parametrize(
    ("kind", "limit", "level", "ending"),
    [
        ("plain", "high", "none", ""),
        ("always", "medium", "medium", "<think>"),
        ("switch", "none", "none", "<think></think>"),
        ("switch", "low", "none", "<think></think>"),
        ("switch", "high", "medium", "<think>"),
        ("levels", "none", "none", "<think></think>"),
        ("levels", "low", "low", "low<think>"),
        ("levels", "max", "high", "high<think>"),
        ("high or max", "low", "none", "<think></think>"),
        ("high or max", "xhigh", "high", "High<think>"),
        ("high or max", "max", "max", "Max<think>"),
        ("no high", "medium", "medium", "<think>"),
        ("no high", "high", "medium", "<think>"),
        ("no high", "max", "xhigh", "Effort: xhigh.<think>"),
        ("no high", "low", "low", "Effort: low.<think>"),
    ],
)
def test_effort_is_an_upper_limit(tmp_path, kind, limit, level, ending):
    service = service_of(tmp_path, TURNS + ENDINGS[kind])
    request = as_response(service, input=HELLO, reasoning={"effort": limit})
    assert (request.echo["reasoning"], prompt(service, request)) == (
        {"effort": level},
        f"(user)Hello{ending}",
    )
    if limit != "none":
        fields = {"messages": HELLO, "output_config": {"effort": limit}}
        thinking = as_message(service, **fields, thinking={"type": "adaptive"})
        assert prompt(service, thinking) == f"(user)Hello{ending}"
        unasked = {"plain": "", "always": "<think>"}.get(kind, "<think></think>")
        assert prompt(service, as_message(service, **fields)) == f"(user)Hello{unasked}"


def test_the_switch_works_without_a_reasoning_parser(tmp_path):
    service = service_of(tmp_path, TURNS + ENDINGS["switch"], reasoning_parser="none")
    requests = [as_response(service, input=HELLO, reasoning={"effort": each}) for each in ("high", "none")]
    requests.append(as_message(service, messages=HELLO, thinking={"type": "disabled"}))
    assert [prompt(service, each).endswith("</think>") for each in requests] == [False, True, True]


@pytest.mark.parametrize("limit", ["none", "minimal", "low"])
def test_less_effort_than_a_template_has_closes_the_reasoning_or_is_refused(tmp_path, limit):
    service = service_of(tmp_path, TURNS + ENDINGS["always"])
    request = as_response(service, input=HELLO, reasoning={"effort": limit})
    assert service.chat.prepare(request.chat, request.params).params.thinking_token_budget == 0
    service = service_of(tmp_path, TURNS + ENDINGS["always"], reasoning_parser="none")
    with pytest.raises(InvalidRequestError) as refusal:
        as_response(service, input=HELLO, reasoning={"effort": limit})
    assert refusal.value.param == "reasoning.effort"


@pytest.mark.parametrize(
    ("kind", "thinking"),
    [("always", {"type": "adaptive"}), ("switch", {"type": "enabled", "budget_tokens": 9})],
)
def test_effort_is_refused_in_the_words_on_which_claude_code_drops_it(tmp_path, kind, thinking):
    service = service_of(tmp_path, TURNS + ENDINGS[kind], reasoning_parser="none")
    with pytest.raises(InvalidRequestError) as refusal:
        as_message(service, messages=HELLO, thinking=thinking, output_config={"effort": "low"})
    assert (
        error_body(refusal.value)["error"]["message"] == "This model does not support the effort parameter."
    )


IS_LATER = "m.role == 'system' and not loop.first"
FOLDED = "(system)A(user)B\n\nC(assistant)D(user)E\n\nF"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS, "(system)A(user)B(system)C(assistant)D(system)E(user)F"),
        (TURNS.replace(TURN, f"{{{{ raise_exception('not first') if {IS_LATER} }}}}{TURN}"), FOLDED),
        (TURNS.replace(TURN, f"{{% if not ({IS_LATER}) %}}{TURN}{{% endif %}}"), FOLDED),
        (
            "".join(TURNS.replace("messages", f"messages if m.role {op} 'system'") for op in ("==", "!=")),
            FOLDED,
        ),
    ],
    ids=["shown", "refused", "dropped", "moved"],
)
def test_a_later_system_message_keeps_its_place(tmp_path, template, expected):
    service = service_of(tmp_path, template)
    roles = "system", "user", "system", "assistant", "system", "user"
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCDEF", strict=True)]
    assert prompt(service, as_message(service, messages=messages)) == expected
    assert prompt(service, as_response(service, input=messages)) == expected


def test_a_system_message_after_a_result_adds_no_turn(tmp_path):
    service = service_of(tmp_path, TURNS.replace("messages", "messages if m.role != 'system'"))
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "A"}
    request = as_response(service, input=[*HELLO, call, result, {"role": "developer", "content": "B"}])
    assert prompt(service, request).endswith("(user)<tool_response>\nA\n\nB\n</tool_response>")


def test_a_message_without_blocks_is_still_a_turn(tmp_path):
    service = service_of(tmp_path, TURNS)
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": []}]
    assert prompt(service, as_message(service, messages=messages)) == "(user)Hello(assistant)Hi(user)"
