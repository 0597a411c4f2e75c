"""The page at `/`. The slow tests drive it in headless Chromium."""

import shutil

import pytest

from tests.support.server import Server, wait_until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> & **b**'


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
    browser.get(f"http://127.0.0.1:{smol_server.port}/")
    say(browser, "Name three rivers of Europe.")
    wait_until(lambda: texts(browser, "#speed")[0].endswith("tokens/s"))
    wait_until(
        lambda: "kept" in texts(browser, "#cache")[0] and texts(browser, "#model") == [smol_server.model]
    )
    browser.save_screenshot(tmp_path / "page.png")
    assert texts(browser, ".assistant")[0].strip()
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
