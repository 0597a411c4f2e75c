"""Remote images, from web servers of our own on loopback."""

import time
from urllib.parse import quote

import pytest

from tailrace import LLM
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError, InvalidRequestError
from tailrace.service.images.reader import read_url
from tailrace.service.images.sources import ImageSource
from tests.images.clients import NAME, anthropic_client, check_chat
from tests.images.host import PICTURE, ImageHost
from tests.images.pictures import asking, chat_part, user
from tests.support.server import CHAT, finish, wait_until


def refusal(server, url):
    return server.post(CHAT, messages=asking(chat_part(url))).error(400)["message"]


def test_a_listed_host_is_fetched_through_redirects(server, hosts, llava):
    url, expected = hosts[0].url("/to?/picture"), [user(PICTURE, "What is it?")]
    check_chat(server.client(), NAME, asking(chat_part(url)), llava, expected)
    block = {"type": "image", "source": {"type": "url", "url": url}}
    counted = anthropic_client(server).messages.count_tokens(model=NAME, messages=asking(block))
    assert counted.input_tokens == len(llava.ids(expected))


def test_no_other_host_is_contacted(server, hosts):
    listed, unlisted = hosts
    target = unlisted.url("/picture")
    for url in target, listed.url(f"/to?{quote(target)}"):
        assert "not in allowed_image_hosts" in refusal(server, url)
    assert "user name" in refusal(server, f"http://{listed.address}@{unlisted.address}/picture")
    assert unlisted.paths == []


def test_local_files_are_never_read(server, hosts, tmp_path):
    PICTURE.save(path := tmp_path / "picture.png")
    for url in str(path), path.as_uri(), hosts[0].url(f"/to?{path.as_uri()}"):
        assert "Local files are never read" in refusal(server, url)


@pytest.mark.parametrize(
    ("path", "words"),
    [("/loop", "over 5 times"), ("/no", "404"), ("/declared", "over the limit"), ("/huge", "over the limit")],
)
def test_a_host_that_misbehaves(server, hosts, path, words):
    assert words in refusal(server, hosts[0].url(path))


def test_a_trickle_meets_the_deadline():
    with ImageHost() as host, pytest.raises(InvalidRequestError, match="downloads took over"):
        read_url(ImageSource(host.url("/trickle"), "image"), {host.address}, time.monotonic() + 0.3)


def test_the_server_answers_while_a_small_request_waits_for_its_image(server, hosts):
    waiting = server.begin_post(CHAT, messages=asking(chat_part(hosts[0].url("/held"))))
    wait_until(lambda: "/held" in hosts[0].paths)
    assert server.post(CHAT).status == 200
    hosts[0].released.set()
    assert finish(waiting).status == 200


def test_by_default_no_host_is_listed(toy):
    with ImageHost() as host, LLM(toy("llava")) as llm:
        with pytest.raises(InvalidRequestError, match="allowed_image_hosts"):
            llm.chat(asking(chat_part(host.url("/picture"))))
        assert host.paths == []


@pytest.mark.parametrize("hosts", ["*", "http://example.com", ["example.com/images"], "example.com:"])
def test_the_option_takes_only_hosts(hosts):
    with pytest.raises(ConfigError, match="allowed_image_hosts"):
        LlmArgs.parse({"model": "toy", "allowed_image_hosts": hosts})
