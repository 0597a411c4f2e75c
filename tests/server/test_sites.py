"""CORS, and keeping other sites' pages away from a server on loopback."""

import asyncio
import json

import pytest

from tailrace.errors import ConfigError
from tailrace.protocols.http import Route
from tailrace.server.access import OriginPolicy
from tailrace.server.app import RoutedApp
from tailrace.server.options import ServeArgs
from tests.support.agent_server import ORIGIN
from tests.support.server import COMPLETIONS

PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
OTHER = "https://other.example"


@pytest.mark.parametrize("origin", [OTHER, "null", "http://127.0.0.1:1", "http://localhost.other.example"])
def test_by_default_no_other_page_can_start_work(toy_server, origin):
    headers = {"origin": origin, "content-type": "text/plain"}
    for response in (
        toy_server.request("POST", COMPLETIONS, '{"prompt": "a"}', headers),
        toy_server.request("OPTIONS", COMPLETIONS, headers=headers | PREFLIGHT),
    ):
        assert "--allowed_origins" in response.error(403)["message"]
        assert "access-control" not in str(response.headers)


def test_its_own_page_needs_no_listing(toy_server):
    headers = {"origin": f"http://127.0.0.1:{toy_server.port}"}
    response = toy_server.request("POST", COMPLETIONS, '{"prompt": "a"}', headers)
    assert response.status == 200
    assert "access-control" not in str(response.headers)


@pytest.mark.parametrize("host", ["other.example:80", "localhost.other.example", "127.0.0.1.other.example"])
def test_a_name_pointed_at_loopback_is_refused(toy_server, host):
    error = toy_server.request("GET", "/v1/models", headers={"host": host, "origin": f"http://{host}"}).error(
        403
    )
    assert error["code"] == "host_not_allowed"
    assert "--allowed_hosts" in error["message"]


@pytest.mark.parametrize("host", ["LocalHost:1", "[::1]", "[::1]:80", "a.localhost", "llm.example:443"])
def test_local_and_listed_names_are_served(agent_server, host):
    assert agent_server.request("GET", "/health", headers={"host": host}).status == 200


def test_a_listed_origin_can_read_replies_streams_and_errors(agent_server):
    page = {"origin": ORIGIN}
    responses = [
        agent_server.request("OPTIONS", COMPLETIONS, headers=page | PREFLIGHT),
        agent_server.request("POST", COMPLETIONS, '{"prompt": "a"}', page | agent_server.headers),
        agent_server.request(
            "POST", COMPLETIONS, '{"prompt": "a", "stream": true}', page | agent_server.headers
        ),
        agent_server.request("POST", COMPLETIONS, '{"prompt": "a"}', page),
    ]
    assert [response.status for response in responses] == [200, 200, 200, 401]
    for response in responses:
        assert response.headers["access-control-allow-origin"] == ORIGIN
        assert "origin" in response.headers["vary"].lower().split(", ")
    assert "authorization" in responses[0].headers["access-control-allow-headers"]
    assert agent_server.request("GET", "/health", headers={"origin": f"{ORIGIN}.other.example"}).status == 403


@pytest.mark.parametrize(
    ("options", "is_loopback", "expected"),
    [
        ({}, False, []),
        ({"allowed_hosts": "llm.example"}, False, "host_not_allowed"),
        ({"allowed_origins": ORIGIN}, False, "origin_not_allowed"),
        ({"allowed_origins": "*"}, True, "host_not_allowed"),
        ({"allowed_origins": "*", "allowed_hosts": "*"}, True, [b"*"]),
        ({"allowed_origins": f"{ORIGIN}, HTTPS://Other.example:443/"}, False, [OTHER.encode()]),
        ({"allowed_origins": [OTHER], "host": "box"}, True, [OTHER.encode()]),
    ],
)
def test_what_each_setting_allows(options, is_loopback, expected):
    args = ServeArgs.parse({"model": "m", **options})
    headers = [(b"host", b"box:8000"), (b"origin", OTHER.encode())]
    scope = {"type": "http", "method": "POST", "path": "/a", "query_string": b"", "headers": headers}
    policy = OriginPolicy(args.origins(), args.hosts(), args.host, is_loopback)
    app, sent = RoutedApp([Route("POST", "/a", lambda each: each.reply(b""))], None, policy), asyncio.Queue()
    asyncio.run(app(scope, None, sent.put))
    start, body = sent.get_nowait(), sent.get_nowait()["body"]
    if start["status"] == 403:
        outcome = json.loads(body)["error"]["code"]
    else:
        outcome = [value for name, value in start["headers"] if name == b"access-control-allow-origin"]
    assert outcome == expected


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("allowed_origins", "app.example"),
        ("allowed_origins", "null"),
        ("allowed_origins", "https://app.example/page"),
        ("allowed_origins", "https://*.example"),
        ("allowed_hosts", "llm.example:443"),
    ],
)
def test_an_item_that_could_never_match_stops_the_start(option, value):
    with pytest.raises(ConfigError, match=option):
        ServeArgs.parse({"model": "m", option: value})
