"""`/openapi.json` is valid, and agrees with the server and with real clients about what a body may be."""

import json
from contextlib import suppress

import anthropic
import openai
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from pydantic import BaseModel

from tests.fuzz.test_requests import BODIES, ENCODER_BODIES

HELLO = [{"role": "user", "content": "Hello"}]


class City(BaseModel):
    name: str


@pytest.fixture(scope="module")
def document(toy_server):
    return toy_server.get("/openapi.json").json()


def errors_of(document, path, body):
    path = path.replace("/models/m/", "/models/{name}/").replace("/models/echo/", "/models/{name}/")
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(schema | {"components": document["components"]})
    return [error.message for error in validator.iter_errors(body)]


def test_the_document_is_valid(document):
    validate(document)


def test_every_path_is_served(toy_server, document):
    for path in document["paths"]:
        assert toy_server.request("GET", path.replace("{name}", "m")).status == 405, path


def test_the_bodies_of_every_protocol_validate(document):
    for path, body in (BODIES | {path: body for path, (_, body) in ENCODER_BODIES.items()}).items():
        assert not errors_of(document, path, body), path


def test_what_real_clients_send_validates(toy_server, document):
    sent = []
    hooks = {"request": [lambda request: sent.append((request.url.path, json.loads(request.content)))]}
    gpt = toy_server.client().with_options(
        http_client=openai.DefaultHttpxClient(event_hooks=hooks, trust_env=False)
    )
    claude = anthropic.Anthropic(
        base_url=str(gpt.base_url).removesuffix("v1/"),
        api_key="unused",
        http_client=anthropic.DefaultHttpxClient(event_hooks=hooks, trust_env=False),
    )
    model = gpt.with_options(http_client=openai.DefaultHttpxClient(trust_env=False)).models.list().data[0].id
    gpt.completions.create(model=model, prompt=[[5, 6]], max_tokens=2, stop=None, logit_bias={"5": 1})
    said = gpt.chat.completions.create(model=model, messages=HELLO, max_tokens=2).choices[0].message
    with suppress(openai.LengthFinishReasonError):
        history = [*HELLO, said.model_dump(), *HELLO]
        gpt.chat.completions.parse(model=model, messages=history, response_format=City, max_tokens=1)
    output = gpt.responses.create(model=model, input=HELLO, max_output_tokens=2).output
    gpt.responses.create(
        model=model, input=[*HELLO, *output, {"id": output[0].id}, *HELLO], max_output_tokens=2
    )
    content = claude.messages.create(model=model, messages=HELLO, max_tokens=2).content
    claude.messages.count_tokens(
        model=model, messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO]
    )
    assert [errors_of(document, path, body) for path, body in sent] == [[]] * 7


@pytest.mark.parametrize(
    ("fields", "is_valid"),
    [
        ({"stream": None, "echo": None, "top_logprobs": None, "other": None}, True),
        ({"store": False, "max_tokens": 2.0, "response_format": {"type": "text"}}, True),
        ({"temprature": 1}, False),
        ({"temperature": "hot"}, False),
        ({"mirostat": 2}, False),
        ({"max_tokens": 0}, False),
        ({"response_format": {"type": "xml"}}, False),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, False),
    ],
)
def test_the_schema_and_the_server_agree(toy_server, document, fields, is_valid):
    path, body = "/v1/chat/completions", {"messages": HELLO, "max_tokens": 2} | fields
    assert (not errors_of(document, path, body)) == is_valid
    assert toy_server.post(path, **body).status == (200 if is_valid else 400)
