import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.text.output_parser import ExpectedCalls, SplittingParser
from tailrace.text.parts import CallArguments, Reasoning, Text
from tailrace.text.reasoning import STYLES, Thinking
from tailrace.text.tools.formats import FORMATS
from tests.text.toy_chats import MARKERS, parsed

CALL = '<tool_call>{"name":"f","arguments":{"id":42}}</tool_call>'
F = ("f", '{"id":42}')


def new_parser(name, state="optional", constrained=False):
    expected = name and ExpectedCalls(FORMATS[name], {"f": {}, "g": {}}, constrained)
    return SplittingParser(Thinking(STYLES["qwen3"], state), expected)


CASES = [
    (None, "<think>a</think>b <", "a", "b <", []),
    (None, "<think>\na\n\nb\n</think>\n\n c", "a\n\nb", " c", []),
    (None, "<think>\n\n</think>\n\nb", "", "b", []),
    (None, "<think>a</thi", "a</thi", "", []),
    (None, "<thin", "", "<thin", []),
    (None, "a <think>b</think>", "", "a <think>b</think>", []),
    ("hermes", CALL, "", "", [F]),
    ("hermes", '<tool_call>{"name":"f","arguments":{}}</tool_call>', "", "", [("f", "{}")]),
    ("hermes", f"<think>{CALL}</think>Sure.\n\n{CALL}\n{CALL}\n", CALL, "Sure.", [F, F]),
    ("hermes", f"a{CALL} b\n", "", "a b\n", [F]),
    ("hermes", '<tool_call>{"arguments":{"id":42},"name":"f"}</tool_call>', "", "", [F]),
    ("hermes", '<tool_call>{"name":"f","arguments":"{\\"id\\":42}"}</tool_call>', "", "", [F]),
    ("hermes", '<tool_call>[{"name":"f"},{"name":"h","arguments":null}]', "", "", [("f", "{}"), ("h", "{}")]),
    ("hermes", CALL[:-3], "", "", [F]),
    ("hermes", CALL.replace("}}", "}"), "", "", [F]),
    ("hermes", CALL.replace("}}", ""), "", "", [("f", '{"id":42')]),
    ("hermes", CALL[:39], "", "", [("f", '{"id')]),
    ("hermes", "Use <tool_call> tags </tool_call>", "", "Use <tool_call> tags </tool_call>", []),
    ("hermes", " \n", "", " \n", []),
    ("llama3", '{"name": "f", "parameters": {"id":42}}', "", "", [F]),
    ("llama3", '{"type": "function", "name": "f", "parameters": {"id":42}};\n{"name": "g", "parameters": {}}',
     "", "", [F, ("g", "{}")]),
    ("llama3", 'Well.<|python_tag|>{"name": "f", "parameters": {"id":42}}', "", "Well.", [F]),
    ("llama3", '{"name": "Ann", "parameters": {}}', "", '{"name": "Ann", "parameters": {}}', []),
    ("llama3", '{"name": "f"}', "", '{"name": "f"}', []),
    ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"id":42}, "id": "abcdefghi"}]', "", "", [F]),
    ("mistral", 'a[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"id":42}[TOOL_CALLS]f{"id":42}', "", "a", [F, F]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "output", "reasoning", "content", "calls"), CASES)
def test_outputs_whole_and_cut(name, output, reasoning, content, calls):
    for pieces in [list(output), *([output[:at], output[at:]] for at in range(len(output) + 1))]:
        assert parsed(new_parser(name), pieces) == (reasoning, content, calls)


def test_reasoning_that_the_prompt_opened():
    for output in "a</think>b", "<think>\na</think>b":
        assert parsed(new_parser(None, "open"), output) == ("a", "b", [])


def test_nothing_is_held_longer_than_it_must_be():
    parser = new_parser("hermes")
    assert parser.feed("<think>a <") == [Reasoning("a ")]
    assert parser.feed("/think>b <t") == [Text("b ")]
    assert parser.feed('ool_call>{"name": "f", "arguments": {"a": "b')[1:] == [CallArguments(0, '{"a": "b')]
    assert new_parser("llama3").feed('{"answer": "a') == [Text('{"answer": "a')]


def test_a_constrained_answer_may_quote_a_call():
    assert parsed(new_parser("hermes", constrained=True), [f'"{CALL}']) == ("", f'"{CALL}', [])
    assert parsed(new_parser("hermes", constrained=True), [CALL]) == ("", "", [F])


SCRAPS = st.sampled_from([*MARKERS, *'{}[]":,;\\<` \naé', '"name"', '"f"', '"arguments"', "```json", "null"])
SOUP = st.lists(SCRAPS, max_size=6).map("".join)
CALLS = st.lists(
    st.tuples(
        st.sampled_from(["f", "g"]),
        st.dictionaries(SOUP, SOUP | st.lists(st.integers(), max_size=2), max_size=2).map(
            lambda arguments: json.dumps(arguments, ensure_ascii=False)
        ),
    ),
    min_size=1,
    max_size=3,
)
NAMES = st.sampled_from(sorted(FORMATS))


def cut(text, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


@given(st.sampled_from([name for name, each in FORMATS.items() if not each.keyed]), CALLS, st.data())
def test_what_is_written_is_read_back(name, calls, data):
    output = "<think>\na\n</think>\n\n" + FORMATS[name].write(calls)
    assert parsed(new_parser(name), cut(output, data)) == ("a", "", calls)


@settings(max_examples=400)
@given(NAMES, st.sampled_from(["optional", "open"]), st.booleans(), CALLS, SOUP, SOUP, st.data())
def test_every_cut_of_a_damaged_output_joins_to_the_whole(name, state, constrained, calls, lead, flaw, data):
    start, *rest = cut(FORMATS[name].write(calls), data)
    output = lead + ("</think>" if state == "open" else "") + start + flaw + "".join(rest[1:])
    whole = parsed(new_parser(name, state, constrained), [output])
    for pieces in output, cut(output, data):
        assert parsed(new_parser(name, state, constrained), pieces) == whole
    if not whole[2] and "<think>" not in output and state == "optional":
        assert whole[1].split() == output.split(), "Text that is not a call is never lost."
