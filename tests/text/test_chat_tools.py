import typing
from types import SimpleNamespace

import msgspec
import pytest

from tailrace.config import LlmArgs
from tailrace.engine.grammars import Grammars, Vocabulary
from tailrace.errors import InvalidRequestError
from tailrace.protocols.openai.chat import ChatCompletionRequest, _chat_request
from tailrace.protocols.openai.messages import ChatMessage
from tailrace.service import ChatRequest, NamedTool, OutputParser, Tool
from tailrace.text import Detokenizer
from tailrace.text.grammar import lark_of
from tailrace.text.reasoning import STYLES
from tailrace.text.roles import Roles, arranged
from tailrace.text.tokenizer import special_among
from tailrace.text.tools.formats import FORMATS, HERMES
from tailrace.types import GuidedDecodingParams, SamplingParams
from tests.text.toy_chats import CITY, TEMPLATES, THINKING, TOOLS, UNNAMED_SYNTAX, chat_service, parsed
from tests.text.toy_tokenizers import CHATML

USER = {"role": "user", "content": "Hello"}
OSLO, TIME, PARIS = ("get", '{"city": "Oslo"}'), ("get_time", "{}"), ("get", '{"city": "Paris"}')
STRICT = [msgspec.structs.replace(TOOLS[0], strict=True), TOOLS[1]]
HISTORY = [
    USER,
    {
        "role": "assistant",
        "tool_calls": [
            {"id": "call_1", "function": {"name": "get", "arguments": {"city": "Bergen"}}},
            {"id": "call_2", "function": {"name": "get", "arguments": '{"city": "Turin"}'}},
        ],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": "sunny"},
    {"role": "tool", "tool_call_id": "call_1", "content": "rainy"},
]


class Model:
    def __init__(self, folder, template=CHATML, **options):
        self.service, self.tokenizer = chat_service(folder, template, **options)
        ids = range(self.tokenizer.vocab_size)
        special = special_among(self.tokenizer, ids)
        pieces = [self.tokenizer.token_bytes(token) for token in ids]
        self.grammars = Grammars(Vocabulary(pieces, special, [self.tokenizer.eos_token_id]))

    def prepare(self, messages=(USER,), answer=None, **chat):
        request = ChatRequest(messages=messages, **chat)
        return self.service.prepare(request, SamplingParams(guided_decoding=answer))

    def says(self, output, **chat):
        """What a client gets for this output, or None if the grammar forbids it."""
        prepared = self.prepare(**chat)
        ids = self.tokenizer.encode(output, add_special_tokens=False)
        if guided := prepared.params.guided_decoding:
            matcher = self.grammars.compile(lark_of(guided)).start.deep_copy()
            for token in [*ids, self.tokenizer.eos_token_id]:
                if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                    return None
                assert matcher.consume_token(token), matcher.get_error()
        stream = Detokenizer(self.tokenizer, [1], marker_ids=getattr(prepared.params, "marker_ids", ()))
        return parsed(prepared.new_parser(), map(stream.push, ids))


def test_the_options_name_every_parser():
    hints = typing.get_type_hints(LlmArgs)
    assert set(typing.get_args(hints["tool_parser"])) == {"auto", *FORMATS, "harmony"}
    assert set(typing.get_args(hints["reasoning_parser"])) == {"auto", "none", *STYLES, "harmony"}


def test_a_plain_chat_is_left_alone(tmp_path):
    model, params = Model(tmp_path), SamplingParams()
    for chat in {}, {"tools": TOOLS, "tool_choice": "none"}:
        prepared = model.service.prepare(ChatRequest(messages=[USER], **chat), params)
        assert prepared.prompt.text == model.tokenizer.render_chat([USER])
        assert (prepared.params is params, prepared.new_parser) == (True, OutputParser)


@pytest.mark.parametrize("name", [*TEMPLATES, "chatml", "unnamed"])
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "no tools"])
def test_the_model_sees_every_tool_call_and_result(tmp_path, name, tools):
    template = (TEMPLATES | {"chatml": CHATML, "unnamed": UNNAMED_SYNTAX})[name]
    text = Model(tmp_path, template).prepare(HISTORY, tools=tools).prompt.text
    assert text.count("Gets.") == bool(tools)
    assert ("You can call" in text) == (bool(tools) and name.startswith(("deepseek", "chatml")))
    assert text.index('{"city": "Bergen"}') < text.index('{"city": "Turin"}') < text.index("sunny")
    assert text.index("Bergen") < text.index("rainy") < text.index("sunny")
    assert ("<tool_response>" in text) == (name == "chatml")


def test_a_template_without_system_messages_or_repeated_roles(tmp_path):
    check = "{{ raise_exception('turns') if m.role != loop.cycle('user', 'assistant') }}"
    model = Model(tmp_path, f"{{% for m in messages %}}{check}{{{{ m.content }}}}{{% endfor %}}")
    text = model.prepare([*HISTORY, USER], tools=TOOLS).prompt.text
    assert text.startswith("You can call")
    assert text.endswith("</tool_response>\n\nHello")


def test_history_is_kept_when_only_the_tool_template_shows_it(tmp_path):
    model = Model(tmp_path, {"default": CHATML, "tool_use": TEMPLATES["hermes"]})
    for choice in "auto", "none":
        assert "Bergen" in model.prepare(HISTORY, tools=TOOLS, tool_choice=choice).prompt.text


def test_the_option_overrides_the_template(tmp_path):
    model = Model(tmp_path, tool_parser="mistral_v11", reasoning_parser="deepseek-r1")
    assert '[TOOL_CALLS]get[ARGS]{"city": "Bergen"}' in model.prepare(HISTORY, tools=TOOLS).prompt.text
    assert model.says("a</think>[TOOL_CALLS]get_time[ARGS]{}", tools=TOOLS) == ("a", "", [TIME])
    assert Model(tmp_path, THINKING, reasoning_parser="none").says("<think>a") == ("", "<think>a", [])


@pytest.mark.parametrize("special", [False, True], ids=["text", "special tokens"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_choice_allows_just_what_it_should(tmp_path, name, special):
    model, form = Model(tmp_path, TEMPLATES[name], special=special), FORMATS[name]

    def allowed(**chat):
        outputs = [[OSLO], [TIME], [OSLO, TIME], [PARIS], [("other", "{}")]]
        results = [model.says(form.write(calls), **chat) for calls in outputs]
        assert all(each in (None, ("", "", calls)) for each, calls in zip(results, outputs, strict=True))
        return [each is not None for each in (*results, model.says("Hi.", **chat))]

    assert model.says(form.write([PARIS, TIME]), tools=TOOLS) == ("", "", [PARIS, TIME])
    assert allowed(tools=STRICT) == [1, 1, 1, 0, 0, 1]
    assert allowed(tools=TOOLS, parallel_tool_calls=False) == [1, 1, 0, 1, 0, 1]
    assert allowed(tools=TOOLS, tool_choice="required") == [1, 1, 1, 0, 0, 0]
    assert allowed(tools=TOOLS, tool_choice=NamedTool("get")) == [1, 0, 0, 0, 0, 0]
    marked = form.trigger * form.unmarked + form.write([OSLO])
    if not form.unmarked:
        assert model.says(f"Hi.\n{marked}", tools=STRICT) == ("", "Hi.", [OSLO])
    assert model.says("Hi." + marked.replace("Oslo", "Paris"), tools=STRICT) is None

    with_answer = {"tools": TOOLS, "answer": GuidedDecodingParams(json=CITY)}
    assert model.says(marked, **with_answer) == ("", "", [OSLO])
    assert model.says(OSLO[1], **with_answer) == ("", OSLO[1], [])
    assert model.says("Hi.", **with_answer) is None


@pytest.mark.parametrize("special", [False, True], ids=["text", "special tokens"])
def test_constraints_start_after_the_reasoning(tmp_path, special):
    model = Model(tmp_path, THINKING, special=special)

    def says(output, mode=None, **chat):
        chat = chat or {"answer": GuidedDecodingParams(choice=["yes", "no"])}
        return model.says(output, chat_template_kwargs={"mode": mode}, **chat)

    assert says("<think>\nhm\n</think>\n\nyes") == says("hm</think>\n\nyes", "open") == ("hm", "yes", [])
    assert says("yes") == says("yes", "off") == ("", "yes", [])
    assert says("<think>hm</think>\n\nmaybe") is says("yes", "open") is None
    assert says("<think>hm</think>\n\nyes", "off") is None
    bad, good = HERMES.write([PARIS]), HERMES.write([OSLO])
    for chat in {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}:
        assert says(f"<think>Paris</think>\n\n{good}", **chat) == ("Paris", "", [OSLO])
        assert says(f"<think>hm</think>\n\n{bad}", **chat) is None
    if not special:
        assert says(f"<think>{bad}</think>\n\nNo.", tools=STRICT) == (bad, "No.", [])


def test_other_special_tokens_are_still_skipped(tmp_path):
    model = Model(tmp_path, "{# [THINK] #}" + CHATML, special=True)
    assert model.says("[THINK]a<s>[/THINK]b<|im_start|>") == ("a", "b", [])


def test_only_the_assistant_can_leave_reasoning_open(tmp_path):
    model = Model(tmp_path, THINKING)
    assert model.says("a", messages=[{"role": "user", "content": "<think>"}]) == ("", "a", [])
    for start, expected in ("<think>a", ("b", "c", [])), ("<think>a</think>", ("", "b</think>c", [])):
        messages = [USER, {"role": "assistant", "content": start}]
        assert model.says("b</think>c", messages=messages, continue_final_message=True) == expected


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(tmp_path):
    model, schema = Model(tmp_path), {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    output = HERMES.write([("f", '{"a": []}')])
    assert model.says(output, tools=[Tool("f", parameters=schema)], tool_choice="required")
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        model.says(output, tools=[Tool("f", parameters=schema, strict=True)])


def test_only_a_strict_tool_is_refused_for_a_value_that_cannot_be_enforced(tmp_path):
    schema, value = {"type": "string", "pattern": r"(a)\1"}, '"aa"'
    model, parameters = Model(tmp_path), {"properties": {"pattern": schema}}
    good, bad = (("f", f'{{"pattern": {each}}}') for each in (value, "true"))
    lenient = {"tools": [Tool("f", parameters=parameters)], "tool_choice": "required"}
    assert model.says(HERMES.write([good]), **lenient) == ("", "", [good])
    assert model.says(HERMES.write([bad]), **lenient) is None
    with pytest.raises(InvalidRequestError, match="cannot be compiled"):
        model.says("", tools=[Tool("f", parameters=parameters, strict=True)])


@pytest.mark.parametrize("name", TEMPLATES)
def test_enforced_calls_that_are_cut_short_leave_no_syntax_in_the_content(tmp_path, name):
    model, form = Model(tmp_path, TEMPLATES[name]), FORMATS[name]
    output = form.write([OSLO, TIME])
    marked = form.trigger * form.unmarked + output
    for chat, text, first_cut in [
        ({"tool_choice": "required"}, output, 0),
        ({}, output, 1 if form.unmarked else len(form.trigger)),
        ({"answer": GuidedDecodingParams(regex="a")}, marked, len(form.trigger)),
    ]:
        new_parser = model.prepare(tools=STRICT, **chat).new_parser
        assert {parsed(new_parser(), [text[:cut]])[1] for cut in range(first_cut, len(text))} == {""}


def test_tools_that_the_template_fails_on_are_described(tmp_path):
    picky = "{{ raise_exception('no') if tools and 'anyOf' in tools | tojson }}"
    model = Model(tmp_path, picky + TEMPLATES["hermes"])
    tool = Tool("f", "Optional.", {"properties": {"a": {"anyOf": [{"type": "null"}]}}})
    assert "You can call" not in model.prepare(tools=TOOLS).prompt.text
    assert "You can call" in model.prepare(tools=[tool]).prompt.text


def test_no_system_message_is_lost_where_the_template_shows_only_the_last(tmp_path):
    template = (
        "{{ (messages | selectattr('role', 'eq', 'system') | list | last).content }}|"
        "{% for m in messages if m.role != 'system' %}{{ m.content }}|{% endfor %}"
    )
    messages = [{"role": "system", "content": "first"}, {"role": "developer", "content": "last"}, USER]
    model = Model(tmp_path, template.replace("| last)", "| last or {})"))
    assert model.prepare(messages).prompt.text == "first\n\nlast|Hello|"
    text = model.prepare(messages, tools=TOOLS).prompt.text
    assert text.startswith("first\n\nYou can call")
    assert text.endswith("\n\nlast|Hello|")


def test_tools_are_refused_where_the_template_shows_them_but_not_how_to_call_them(tmp_path):
    template = "{{ tools | tojson if tools }}" + CHATML
    with pytest.raises(InvalidRequestError, match="tool_parser") as refusal:
        Model(tmp_path, template).prepare(tools=TOOLS)
    assert refusal.value.param == "tools"
    model = Model(tmp_path, template, tool_parser="pythonic")
    assert "You can call" not in model.prepare(tools=TOOLS).prompt.text
    assert model.says("[get(city='Oslo'), get_time()]", tools=TOOLS) == ("", "", [OSLO, TIME])
    assert model.says("[1, 2] or [other(a=1)]", tools=TOOLS) == ("", "[1, 2] or [other(a=1)]", [])


def test_a_template_that_renders_no_calls_is_taken_at_its_word(tmp_path):
    words = 'Answer with <call>\n{"name": <name>, "arguments": <object>}\n</call>'
    model = Model(tmp_path, f"{{% if tools %}}{{{{ tools | tojson }}}}{words}{{% endif %}}{CHATML}")
    call = '<call>\n{"name": "get", "arguments": {"city": "Bergen"}}\n</call>'
    assert model.says(call, tools=TOOLS) == ("", "", [("get", '{"city": "Bergen"}')])
    text = model.prepare(HISTORY, tools=TOOLS).prompt.text
    assert f"assistant\n{call}" in text
    assert "tool\nrainy" in text
    assert "You can call" not in text


def test_a_template_that_only_mentions_reasoning_can_be_kept_from_it(tmp_path):
    model = Model(tmp_path, "{# </think> #}" + CHATML)
    effort = model.service.format.efforts.within("low")
    assert effort.level == "none"
    params = model.prepare(chat_template_kwargs=effort.template_variables).params
    assert (params.thinking_token_budget, params.reasoning.closer) == (0, "</think>")
    assert model.prepare().params.thinking_token_budget is None


def test_the_system_message_outlasts_a_result(tmp_path):
    as_nemo = (
        "{% set system = messages[0].content"
        " if (messages[0].role, messages[-1].role) == ('system', 'user') %}"
        "{{ system }}{% set messages = messages | rejectattr('role', 'eq', 'system') %}"
    )
    model, system = (
        Model(tmp_path, as_nemo + TEMPLATES["mistral"]),
        {"role": "system", "content": "Be brief."},
    )
    assert "(user)Be brief.\n\nHello" in model.prepare([system, *HISTORY], tools=TOOLS).prompt.text
    assert model.prepare([system, *HISTORY, USER], tools=TOOLS).prompt.text.startswith("Be brief.")


def test_the_user_may_speak_right_after_a_result(tmp_path):
    check = "{{ raise_exception('turns') if 'tool user' in messages | map(attribute='role') | join(' ') }}"
    for start, end in (check, "sunny(assistant)OK.(user)Hello"), ("", "sunny(user)Hello"):
        text = (
            Model(tmp_path, start + TEMPLATES["mistral"]).prepare([*HISTORY, USER], tools=TOOLS).prompt.text
        )
        assert end in text


def test_a_chat_with_no_user_message_gets_the_templates_own_tools(tmp_path):
    model, messages = Model(tmp_path, TEMPLATES["hermes"]), [{"role": "system", "content": "Work."}]
    expected = model.tokenizer.render_chat(messages, tools=[each.as_given() for each in TOOLS])
    assert model.prepare(messages, tools=TOOLS).prompt.text == expected


def test_joined_messages_keep_the_reasoning_of_each():
    turns = [{"role": "assistant", "content": each, "reasoning_content": each.upper()} for each in "ab"]
    [joined] = arranged(turns, Roles(takes_repeated_roles=False))
    assert (joined["content"], joined["reasoning_content"]) == ("a\n\nb", "A\n\nB")


def test_reasoning_that_the_other_switch_turns_on_is_not_closed(tmp_path):
    model = Model(tmp_path, THINKING)
    for thinking, budget in (False, 0), (True, None):
        prepared = model.prepare(chat_template_kwargs={"enable_thinking": False, "thinking": thinking})
        assert prepared.params.thinking_token_budget == budget


def test_think_turns_reasoning_on_where_every_level_is_above_medium(tmp_path):
    level = "{{ 'max' if reasoning_effort != 'high' else 'high' }}<think>"
    model = Model(tmp_path, f"{CHATML}{{% if enable_thinking %}}{level}{{% endif %}}")
    request = ChatCompletionRequest(messages=[ChatMessage(role="user", content="Hello")], think=True)
    chat = _chat_request(SimpleNamespace(chat=model.service), request)
    assert list(model.service.format.efforts.levels) == ["high", "max"]
    assert model.service.prepare(chat, SamplingParams()).prompt.text.endswith("<think>")


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize("place", [2, 3])
def test_a_message_among_results_is_put_after_them(tmp_path, role, place):
    model, note = Model(tmp_path, TEMPLATES["mistral"]), {"role": role, "content": "Hurry."}
    text = model.prepare([*HISTORY[:place], note, *HISTORY[place:]], tools=TOOLS).prompt.text
    assert text.index("rainy") < text.index("sunny") < text.index("Hurry.")
