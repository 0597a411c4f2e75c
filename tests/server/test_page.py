"""The page at `/`. The slow tests drive it in headless Chromium."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.server import CHAT, Server, wait_until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> & **b**'
# The page has no sampling controls, so they are added on the way out.
GREEDY = """
const send = fetch;
fetch = (path, {body, ...rest}) =>
  send(path, {...rest, body: body && JSON.stringify({...JSON.parse(body), temperature: 0, max_tokens: 48})});
"""
# Gives the status and the body, or the name of the error if the browser withholds them.
CALL = """
const [url, options, done] = arguments;
fetch(url, options).then(async reply => done([reply.status, await reply.text()]), error => done(error.name));
"""


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (
        *(
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--window-size=900,640",
            "--no-proxy-server",
        ),
        *("--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@contextmanager
def other_site(folder):
    """Yields the origin of an empty page."""
    (folder / "index.html").write_text("<!doctype html><title>Another site</title>")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{site.server_port}"
        finally:
            site.shutdown()


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def say(browser, text):
    browser.find_element("id", "text").send_keys(text + "\n")


def test_the_page_may_load_nothing_from_elsewhere(toy_server):
    response = toy_server.get("/")
    assert (response.status, response.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert response.headers["content-security-policy"].startswith("default-src 'none'; style-src 'sha256-")
    assert b"//" not in response.body.replace(b"// ", b"")


@pytest.mark.slow
def test_a_chat_with_a_real_model(smol_server, browser, tmp_path):
    question = "Name three rivers of Europe."
    expected = smol_server.reply(CHAT, messages=[{"role": "user", "content": question}], max_tokens=48)
    browser.get(f"http://127.0.0.1:{smol_server.port}/")
    browser.execute_script(GREEDY)
    say(browser, question)
    wait_until(
        lambda: texts(browser, "#speed")[0].endswith("tokens/s") and texts(browser, "#send") == ["Send"]
    )
    wait_until(
        lambda: "kept" in texts(browser, "#cache")[0] and texts(browser, "#model") == [smol_server.model]
    )
    browser.save_screenshot(tmp_path / "page.png")
    assert texts(browser, ".assistant") == [expected["choices"][0]["message"]["content"]]
    browser.find_element("id", "clear").click()
    smol_server.wait_until_idle()
    assert texts(browser, "main p") == []


@pytest.mark.slow
def test_the_key_markup_as_text_stopping_and_history(talking_toy, strings, smol_tokenizer, browser):
    with Server(talking_toy, "--api_key", "secret", strings=strings, api_key="secret") as server:
        browser.get(f"http://127.0.0.1:{server.port}/")
        say(browser, MARKUP)
        assert "API key" in wait_until(lambda: texts(browser, ".error"))[0]
        browser.find_element("id", "key").send_keys("secret")
        with strings.pulled("script", [*smol_tokenizer.encode(MARKUP), 2]):
            say(browser, "")  # The refused message is back in the box.
            wait_until(
                lambda: texts(browser, ".assistant")[-1] == MARKUP and texts(browser, "#send") == ["Send"]
            )
        assert (texts(browser, ".user"), texts(browser, "main p *"), browser.title) == (
            [MARKUP],
            [],
            "Tailrace",
        )

        first = server.metric("prompt_tokens_total")
        strings.pull("slow")
        with strings.pulled("script", [100] * 8000):
            say(browser, "a")
            wait_until(
                lambda: (
                    texts(browser, "#queue") == ["1 running, 0 waiting"] and texts(browser, ".assistant")[-1]
                )
            )
            browser.find_element("id", "send").click()
            server.wait_until_idle()
        assert server.metric("requests_finished_total", finish_reason="cancelled") == 1
        assert server.metric("prompt_tokens_total") > 2 * first + len(smol_tokenizer.encode(MARKUP))


@pytest.mark.slow
def test_only_a_listed_origins_page_can_use_the_server(talking_toy, browser, tmp_path):
    key = {"authorization": "Bearer secret", "content-type": "application/json", "x-stainless-lang": "js"}
    body = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, "stream": true}'

    def call(server, path, method="POST", **options):
        options = {"method": method, "body": body if method == "POST" else None, **options}
        return browser.execute_async_script(CALL, f"http://127.0.0.1:{server.port}{path}", options)

    with (
        other_site(tmp_path) as listed,
        other_site(tmp_path) as unlisted,
        Server(talking_toy, "--allowed_origins", listed, "--api_key", "secret", api_key="secret") as keyed,
        Server(talking_toy) as default,
    ):
        browser.get(unlisted)
        for server in keyed, default:
            assert call(server, CHAT, headers=key) == call(server, "/health", "GET") == "TypeError"
        # This kind is sent without a preflight, so only the server can stop it.
        assert call(default, CHAT, mode="no-cors") == [0, ""]
        assert keyed.metric("prompt_tokens_total") == default.metric("prompt_tokens_total") == 0

        browser.get(listed)
        status, events = call(keyed, CHAT, headers=key)
        assert (status, events.splitlines()[-2]) == (200, "data: [DONE]")
        status, events = call(
            keyed, "/v1/messages", headers={"x-api-key": "secret", "anthropic-version": "1"}
        )
        assert (status, events.splitlines()[-3]) == (200, "event: message_stop")
        assert call(keyed, CHAT)[0] == 401
        assert call(keyed, "/v1/responses/resp_0", "DELETE", headers=key)[0] == 404
