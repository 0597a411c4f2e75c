import json
import re

import jsonschema
import pydantic
import pytest

from tests.support.server import CHAT, COMPLETIONS

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "city": {"type": "string", "maxLength": 8}},
    "required": ["ok", "city"],
    "additionalProperties": False,
}
NUMBER_TAG = {"begin": "<n>", "schema": {"enum": [7]}, "end": "</n>"}


def text_of(server, path=COMPLETIONS, **fields):
    (choice,) = server.reply(path, **{"max_tokens": 100} | fields)["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["text"] if path == COMPLETIONS else choice["message"]["content"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"response_format": {"type": "json", "schema": SCHEMA}, "temperature": 2},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA, "regex": None}, "temperature": 1, "top_k": 5},
    ],
)
def test_even_random_weights_fit_a_schema(toy_server, path, fields):
    jsonschema.validate(json.loads(text_of(toy_server, path, seed=1, **fields)), SCHEMA)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"[a-c]{3}/é\n😀"}, r"[a-c]{3}/é\n😀"),
        ({"response_format": {"type": "regex", "regex": ""}}, ""),
        ({"guided_choice": ['a"b', "<|im_end|>😀"], "logit_bias": {"81": -100}}, r"<\|im_end\|>😀"),
        ({"guided_choice": ["a\x7f"]}, r"a\x7f"),
        (
            {"guided_regex": r"\d[\d.]\d", "logit_bias": dict.fromkeys(range(30, 42), -100)},
            "[0-9][0-9.][0-9]",
        ),
        ({"guided_grammar": 'start: "x" /[0-9]/ "y"'}, r"x\dy"),
        ({"response_format": {"type": "ebnf", "ebnf": 'root ::= "(" [0-9] ")"'}}, r"\(\d\)"),
    ],
    ids=str,
)
def test_other_constraints(toy_server, fields, pattern):
    assert re.fullmatch(pattern, text_of(toy_server, **fields))


@pytest.mark.parametrize(
    "spec",
    [
        {"structures": [NUMBER_TAG], "triggers": ["<"]},
        {
            "format": {
                "type": "triggered_tags",
                "triggers": ["<"],
                "tags": [
                    {
                        "begin": "<n>",
                        "content": {"type": "json_schema", "json_schema": {"enum": [7]}},
                        "end": "</n>",
                    }
                ],
            }
        },
    ],
)
def test_a_trigger_starts_its_structure(toy_server, smol_tokenizer, spec):
    bias = {str(smol_tokenizer.encode("<")[0]): 100}
    reply = toy_server.reply(COMPLETIONS, response_format={"type": "structural_tag", **spec}, logit_bias=bias)
    assert re.match("(<n>7</n>[^<]*){2}", reply["choices"][0]["text"])


def test_the_clients_own_parser_and_stream_on_a_real_model(smol_server):
    class Capital(pydantic.BaseModel):
        capital: str

    request = {"model": smol_server.model, "temperature": 0, "max_tokens": 60, "response_format": Capital}
    request["messages"] = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    completions = smol_server.client().chat.completions
    assert "Paris" in completions.parse(**request).choices[0].message.parsed.capital
    with completions.stream(**request) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.parsed.capital


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "(a["},
        {"guided_regex": 5},
        {"guided_choice": []},
        {"guided_grammar": "start: missing"},
        {"guided_grammar": "root ::= ("},
        {"guided_json": "{"},
        {"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"guided_json": {"$ref": "http://127.0.0.1:1/schema"}},
        {"guided_json": {"type": "array", "uniqueItems": True}},
        {"guided_regex": "a" * 2**20},
        {"structured_outputs": {"regex": "a", "whitespace": 1}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": {"type": "nope"}},
            }
        },
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "regex"}},
        {"response_format": {"type": ["xml"]}},
        {"response_format": {"type": "text", "schema": {}}},
        {"response_format": {"type": "structural_tag", "structures": [NUMBER_TAG], "triggers": ["["]}},
        {"response_format": {"type": "json_object"}, "guided_regex": "a"},
        {"ignore_eos": True, "guided_regex": "a"},
        {"min_tokens": 3, "guided_regex": "a"},
    ],
    ids=lambda fields: str(fields)[:70],
)
def test_a_bad_constraint_is_a_400_that_names_its_field(toy_server, fields, stream):
    error = toy_server.post(CHAT, stream=stream, **fields).error(400)
    assert error["param"] == next(iter(fields))
    assert error["param"] in error["message"]
    assert len(error["message"]) < 700
