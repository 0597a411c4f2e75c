"""A server that is set up for any client: its model has several names, and unknown fields pass."""

import json

import pytest

from tailrace.cli.yaml_options import read_assignment
from tailrace.errors import ConfigError
from tailrace.server.options import ServeArgs
from tests.support.agent_server import post
from tests.support.server import CHAT, COMPLETIONS, Server

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
}


@pytest.fixture(scope="module")
def server(talking_toy):
    names = [f"--served_model_name={name}" for name in ("toy", "a,b", "*")]
    with Server(talking_toy, *names, "--ignore_unknown_fields", "--allow_model_management") as server:
        yield server


def manage(server, name, verb, **options):
    body = {"parameters": {"config": json.dumps(options)}} if options else {}
    return post(server, f"/v2/repository/models/{name}/{verb}", **body)


def listed(server):
    return [card.id for card in server.client().models.list()]


@pytest.mark.parametrize("path", BODIES)
def test_every_api_answers_to_any_name_under_the_first(server, path):
    for name in "toy", "a,b", "gpt-4o":
        assert post(server, path, model=name, **BODIES[path]).json()["model"] == "toy"


def test_each_name_is_listed(server):
    assert listed(server) == ["toy", "a,b"]
    assert [server.client().models.retrieve(name).id for name in ("a,b", "gpt-4o")] == ["a,b", "toy"]


def test_kserve_takes_only_the_listed_names(server):
    assert server.get("/v2/models/a,b/ready").status == 200
    assert server.get("/v2/models/gpt-4o").status == manage(server, "gpt-4o", "unload").status == 404


def test_names_are_not_shared_and_outlast_a_reload(server, talking_toy):
    assert b"taken" in manage(server, "a,b", "load", model=str(talking_toy)).body
    assert manage(server, "other", "load", model=str(talking_toy)).status == 200
    assert [server.reply(COMPLETIONS, model=name)["model"] for name in ("other", None)] == ["other", "toy"]
    assert manage(server, "other", "unload").status == 200
    assert server.post(COMPLETIONS, model="other").error(404)
    assert manage(server, "a,b", "unload").status == 200
    assert server.post(COMPLETIONS, model="gpt-4o").error(404)
    assert manage(server, "toy", "load", max_seq_len=512).status == 200
    assert listed(server) == ["toy", "a,b"]
    assert server.reply(COMPLETIONS, model="gpt-4o")["model"] == "toy"


def test_unknown_fields_are_logged_once_without_their_values(server):
    for path, body in (BODIES | {"/v2/models/toy/generate": {"text_input": "Hello"}}).items():
        assert post(server, path, **body, novel="private").status == 200, path
    assert server.log.count("'novel'") == 1
    assert "private" not in server.log
    assert server.post(CHAT, mirostat=2).error(400)["param"] == "mirostat"
    assert server.post(CHAT, response_format={"type": "text", "novel": 1}).error(400)


def test_names_in_options():
    (spec,) = ServeArgs.parse(
        {"model": "m"} | read_assignment(ServeArgs, "served_model_name=[007, no]")
    ).specs()
    assert spec.names == ["007", "no"]
    assert ServeArgs(model="m", served_model_name="*").specs()[0].name == "m"
    for name, problem in ("b", "Two models are called 'b'"), ("*", "Only one model"):
        models = tuple({"model": model, "served_model_name": [model, name]} for model in "xy")
        with pytest.raises(ConfigError, match=problem):
            ServeArgs(models=models).specs()
