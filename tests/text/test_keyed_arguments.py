"""Tagged, Python-style and Gemma-style arguments: derived from a template, parsed, typed and enforced."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tailrace.errors import InvalidRequestError
from tailrace.service import Tool
from tailrace.text.grammar import lark_of
from tailrace.text.output_parser import ExpectedCalls, SplittingParser
from tailrace.text.syntax import KEY
from tailrace.text.tools import values
from tailrace.text.tools.argument_grammar import arguments_rule
from tailrace.text.tools.formats import FORMATS, KeyedArguments
from tailrace.text.tools.rules import Rules
from tests.text.test_chat_tools import Model
from tests.text.test_output_parser import cut
from tests.text.toy_chats import calls_template, parsed

_RAW = "{{ v if v is string else v | tojson }}"
_QUOTED = (
    "{% macro q(v) %}{% if v is string %}<q>{{ v }}<q>{% elif v is mapping %}"
    "{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro n(k, v) %}<a><{{ k }}>{% if v is mapping %}{% for j, x in v.items() %}{{ n(j, x) }}{% endfor %}"
    "{% elif v is sequence and v is not string %}{% for x in v %}{{ n('li', x) }}{% endfor %}"
    f"{{% else %}}{_RAW}{{% endif %}}<a></{{{{ k }}}}>{{% endmacro %}}"
)


def _arguments(each):
    return f"{{% for k, v in f.arguments.items() %}}{each}{{% endfor %}}"


# No model writes these, so only derivation can know them.
SYNTAXES = {
    "tagged": calls_template(
        "<do={{ f.name }}>" + _arguments(f"\n<in={{{{ k }}}}>\n{_RAW}{{{{ '\n' }}}}</in>") + "</do>"
    ),
    "typed": calls_template(
        "<do>{{ f.name }}"
        + _arguments(f'<in key="{{{{ k }}}}" raw="{{{{ "yes" if v is string else "no" }}}}">{_RAW}</in>')
        + "</do>"
    ),
    "wrapped": calls_template(
        "<do>{{ f.name }}"
        + _arguments(
            f"<in {{{{ k }}}}>{{% if v is string and '<' in v %}}<![[{{{{ v }}}}]]>"
            f"{{% else %}}{_RAW}{{% endif %}}</in>"
        )
        + "</do>"
    ),
    "python": calls_template(
        "<do>{{ f.name }}("
        + _arguments("{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}")
        + ")</do>"
    ),
    "quoted": _QUOTED + calls_template("<do>call:{{ f.name }}{{ q(f.arguments) }}</do>"),
    "nested": _NESTED + calls_template("<do>{{ f.name }}" + _arguments("{{ n(k, v) }}") + "</do>"),
}
POINT = {
    "type": "object",
    "properties": {"tag": {"enum": ["7", "b"]}, "x": {"type": "number"}},
    "required": ["tag"],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "pattern": "^[0-9]{2,4}$"}, {"type": "null"}]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code"],
    "$defs": {"point": POINT | {"additionalProperties": False}},
}
TOOL = Tool("f.g:h", "Does.", SCHEMA)
SCRAPS = [*"<>&\"'\\\n ,:()[]{}é🦀", "12", "0.5", "true", "null", "</in>x", "<do>", "</think>", "\\n", "a"]
ARGUMENTS = st.fixed_dictionaries(
    {"code": st.lists(st.sampled_from(SCRAPS), max_size=8).map("".join)},
    optional={
        "count": st.integers(1, 9),
        "flag": st.booleans(),
        "note": st.sampled_from(["007", "12"]),
        "points": st.lists(
            st.fixed_dictionaries({"tag": st.sampled_from("7b")}, optional={"x": st.sampled_from([1, -2.5])}),
            min_size=1,
            max_size=2,
        ),
    },
).map(lambda each: dict(sorted(each.items())))


@pytest.fixture(scope="module", params=SYNTAXES)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("syntax"), SYNTAXES[request.param])


def output_of(model, *arguments):
    calls = [{"id": "a", "function": {"name": TOOL.name, "arguments": each}} for each in arguments]
    text = model.tokenizer.render_chat([{"role": "assistant", "tool_calls": calls}])
    return text.removeprefix("(assistant)").removesuffix("(assistant)")


def decoded(result):
    return result and (result[1], [(name, json.loads(text)) for name, text in result[2]])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(ARGUMENTS, min_size=1, max_size=2), st.data())
def test_what_the_template_writes_comes_back_exactly_however_it_is_split(model, arguments, data):
    output, new_parser = output_of(model, *arguments), model.prepare(tools=[TOOL]).new_parser
    whole = parsed(new_parser(), [f"Hm.\n{output}"])
    assert decoded(whole) == ("Hm.", [(TOOL.name, each) for each in arguments])
    for pieces in f"Hm.\n{output}", cut(f"Hm.\n{output}", data):
        assert parsed(new_parser(), pieces) == whole


@settings(max_examples=60, derandomize=True, deadline=None)
@given(ARGUMENTS, st.lists(st.sampled_from(SCRAPS), max_size=3).map("".join), st.data())
def test_every_split_of_a_damaged_call_gives_the_same(model, arguments, flaw, data):
    start, *rest = cut(output_of(model, arguments), data)
    output, new_parser = start + flaw + "".join(rest[1:]), model.prepare(tools=[TOOL]).new_parser
    whole = parsed(new_parser(), [output])
    for pieces in output, cut(output, data):
        assert parsed(new_parser(), pieces) == whole
    assert whole[2] or whole[1] == output


def test_a_call_that_is_cut_inside_a_value_is_not_valid_json(model):
    output = output_of(model, {"code": "rm -r /tmp/only/this"})
    [(_, text)] = parsed(model.prepare(tools=[TOOL]).new_parser(), output.partition("only")[0])[2]
    assert text == '{"code": "rm -r /tmp/'


def test_our_own_writing_of_a_call_is_read_back(model):
    form = model.service.format.dialect(with_tools=True).format
    arguments = {"code": "a < 1\n", "count": 2, "flag": False, "points": [{"tag": "7", "x": 1.5}]}
    output = form.write([(TOOL.name, json.dumps(arguments))])
    for choice in "auto", "required":
        assert decoded(model.says(output, tools=[TOOL], tool_choice=choice)) == ("", [(TOOL.name, arguments)])


def test_whatever_the_grammar_allows_fits_the_schema(model):
    code = {"type": "string", "maxLength": 4, "allOf": [{"pattern": "^a"}, {"pattern": "[0-9]$"}]}
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"code": code}}
    prepared = model.prepare(
        tools=[Tool("f", parameters=schema, strict=True)], tool_choice="required", parallel_tool_calls=False
    )
    grammar, chance, keys = (
        model.grammars.compile(lark_of(prepared.params.guided_decoding)),
        random.Random(0),
        set(),
    )
    for _ in range(25):
        matcher, ids = grammar.start.deep_copy(), []
        while not matcher.is_accepting():
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            ids.append(chance.choice(np.flatnonzero(bits).tolist()))
            assert matcher.consume_token(ids[-1])
        text, [(_, arguments)] = decoded(parsed(prepared.new_parser(), [model.tokenizer.decode(ids)]))
        assert not text
        jsonschema.validate(arguments, schema)
        keys |= arguments.keys()
    assert keys == SCHEMA["properties"].keys()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "\n a \n", "\n a \n"),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": ["string", "null"]}, "1.0", "1.0"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"anyOf": [{"type": "string"}, {"const": False}]}, "true", "true"),
        ({"type": "number"}, " 3 ", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None, (1, 2,)]", ["a", None, [1, 2]]),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"$ref": "#/properties/a/$defs/b%20c", "$defs": {"b c": {"type": "string"}}}, "1", "1"),
        ({"$ref": "#/properties/a/x/" + "9" * 5000, "x": []}, "1", 1),
        ({"oneOf": [{"const": each} for each in [*range(2000), "-1"]]}, "-1", "-1"),
        ({}, "[1]", [1]),
        ({}, "NaN", "NaN"),
        ({}, "[" * 5000, "[" * 5000),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_tagged_value_is_typed_by_the_schema(schema, text, value):
    expected = ExpectedCalls(FORMATS["qwen3_coder"], {"f": {"properties": {"a": schema}}})
    output = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert decoded(parsed(SplittingParser(None, expected), [output])) == ("", [("f", {"a": value})])


@pytest.mark.parametrize(
    "output",
    [
        "<function=f>\n<parameter=a>\nb\n</parameter>\n</function>\n</tool_call>",
        "<tool_call><function=f><parameter=a>b</parameter></tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>",
    ],
    ids=["no trigger", "no line breaks or end of the function", "no ending"],
)
def test_a_model_may_stray_from_its_tags(output):
    parser = SplittingParser(None, ExpectedCalls(FORMATS["qwen3_coder"], {"f": {}}))
    assert parsed(parser, output) == ("", "", [("f", '{"a": "b"}')])


def test_python_strings_may_use_any_quotes_and_escapes():
    output = r'''[f(a='it's', b="""x"y""", c="\u00e9\ud83e\udd80\x41\d\ud800")]'''
    parser = SplittingParser(None, ExpectedCalls(FORMATS["pythonic"], {"f": {}}))
    assert decoded(parsed(parser, output)) == ("", [("f", {"a": "it's", "b": 'x"y', "c": r"é🦀A\d\ud800"})])


@pytest.mark.parametrize(
    ("text", "value"),
    [("[TODO]", "[TODO]"), ("(see above)", "(see above)"), ("(1)", "(1)"), ("['a', None]", ["a", None])],
)
def test_text_in_brackets_is_not_taken_for_a_python_list(text, value):
    form = FORMATS["qwen3_coder"]
    form = replace(form, keyed=replace(form.keyed, python_constants=True))
    output = form.write([("f", json.dumps({"a": text}))])
    parser = SplittingParser(None, ExpectedCalls(form, {"f": {}}))
    assert decoded(parsed(parser, [output])) == ("", [("f", {"a": value})])


def test_a_schema_whose_parts_multiply_is_given_up_early(monkeypatch):
    schema = {"allOf": [{"$ref": "#"}] * 2, "required": ["a"] * 3000}
    merges, merged = [], values._merged
    monkeypatch.setattr(values, "_merged", lambda *both: merges.append(None) or merged(*both))
    assert values.branches(schema, schema) == []
    assert len(merges) < 100


def test_keys_that_look_like_syntax_are_read_as_the_grammar_forces_them(model):
    inner = {"type": "object", "properties": {"size (cm)": {"type": "integer"}}}
    keys = {"/path": {"type": "string"}, "dc:title": {"type": "string"}, "f(x)": inner}
    tool = Tool(TOOL.name, parameters={"type": "object", "properties": keys})
    arguments = {"/path": "a", "dc:title": "1", "f(x)": {"size (cm)": 2}}
    output = model.service.format.dialect(with_tools=True).format.write([(tool.name, json.dumps(arguments))])
    for choice in "auto", "required":
        assert decoded(model.says(output, tools=[tool], tool_choice=choice)) == ("", [(tool.name, arguments)])


def _forcing(model, properties, definitions=None):
    schema = {"type": "object", "properties": properties, "$defs": definitions or {}}
    prepared = model.prepare(tools=[Tool("f", parameters=schema)], tool_choice="required")
    return prepared.params.guided_decoding.grammar


def _list_of(name):
    return {"type": "array", "items": {"$ref": f"#/$defs/{name}"}}


def test_an_argument_takes_only_its_own_definitions_into_the_grammar(model):
    definitions = {f"d{at}": {"type": "integer", "minimum": 7000 + at} for at in range(8)}
    assert _forcing(model, {name: _list_of(name) for name in definitions}, definitions).count("7003") == 1


def test_a_list_that_must_be_empty_can_be_forced(model):
    assert model.grammars.compile(_forcing(model, {"a": {"type": "array", "items": False}}))


def test_a_grammar_that_would_be_too_large_or_too_deep_is_refused():
    tool = Tool(
        "f",
        strict=True,
        parameters={
            "properties": {f"p{at}": _list_of("d") for at in range(200)},
            "$defs": {"d": {"type": "array", "items": {"const": "a" * 50_000}}},
        },
    )
    with pytest.raises(InvalidRequestError, match="too large to enforce"):
        arguments_rule(Rules({}), FORMATS["qwen3_coder"].keyed, tool, is_required=True)
    chain = {f"d{at}": _list_of(f"d{(at + 1) % 400}") for at in range(400)}
    tool = Tool("f", strict=True, parameters={"properties": {"a": _list_of("d0")}, "$defs": chain})
    with pytest.raises(InvalidRequestError, match="nest too deeply"):
        arguments_rule(Rules({}), KeyedArguments(opening=f"{KEY}:", quote="<q>"), tool, is_required=True)
