"""Custom tools: their grammars as regexes, and their input from a call's arguments."""

import json
import re

import llguidance
import pytest

from tailrace.protocols.custom_tools import InputDecoder, arguments_for, custom_tool
from tailrace.protocols.lark_regex import regex_of_lark
from tailrace.text.json_schema import enforceable

EDITS = """\
// One or more edits.
start: "@begin" LF edit+ "@end"i [LF]
?edit: "add " PATH LF line*  -> addition
     | "drop " PATH LF
line: ("+" | "-") /(.*)/ LF
PATH: /[a-z.\\/]+/
%import common.LF
"""


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ('@begin\nadd a/b.py\n+x = "1"\n-\ndrop c\n@END\n', True),
        ("@begin\ndrop c\n@end", True),
        ("@begin\n@end", False),
        ("@begin\ndrop c\n+x\n@end", False),
        ("@begin\nadd c\nx\n@end", False),
    ],
)
def test_a_grammar_without_recursion_becomes_a_regex(text, fits):
    assert bool(re.fullmatch(regex_of_lark(EDITS), text)) == fits


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "(" start ")" | "x"',
        'start: "a" "b"\n%ignore " "',
        'start: "a"~3',
        'start: ("a"',
        'start: "a")',
        'start: "a',
        "start: missing",
        "| a",
        "start: " + "(" * 5000,
        "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "x"',
    ],
    ids=range(10),
)
def test_any_other_grammar_has_no_regex(grammar):
    assert regex_of_lark(grammar) is None


@pytest.mark.parametrize(
    ("syntax", "definition", "fitting", "other"),
    [
        ("lark", EDITS, '@begin\nadd a/b\n+\t"é"\\\r\n@END', "@begin\n@end"),
        ("lark", "start: /a./s /b./", "a\nb\r", "a\nb\n"),
        ("regex", r"(?s)a.(?-s:.)[.]\.", "a\nb..", "a\n\n.."),
    ],
)
def test_the_schema_admits_what_the_grammar_does(syntax, definition, fitting, other):
    tool = custom_tool("x", None, syntax, definition)
    grammar = f"start: %json {json.dumps(enforceable(tool.parameters, strict=tool.strict))}"
    for text in fitting, other:
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
        is_read = matcher.consume_tokens(list(json.dumps(arguments_for(text), ensure_ascii=False).encode()))
        assert (is_read and matcher.is_accepting()) == (text == fitting)


AWKWARD = 'if a < b:\n\tprint("\\n 🦀 é")\\'


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"input": AWKWARD}), AWKWARD),
        (json.dumps({"input": AWKWARD, "other": "x"}, ensure_ascii=False, indent=1), AWKWARD),
        (json.dumps({"other": "x", "input": AWKWARD}), AWKWARD),
        (json.dumps({"code": AWKWARD}), AWKWARD),
        (r'{"input": "\d \user \ud83e \ud83e\u0041"}', "\\d \\user \ufffd \ufffdA"),
        ('{"input": "cut of\\', "cut of"),
        ("{}", ""),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_the_input_is_the_same_wherever_the_arguments_are_split(arguments, expected):
    for deltas in [*([arguments[:at], arguments[at:]] for at in range(len(arguments))), arguments]:
        decoder = InputDecoder()
        assert "".join(map(decoder.feed, deltas)) + decoder.finish() == expected
