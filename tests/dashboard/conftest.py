import pytest

from tests.support.browser import DESKTOP, PATIENCE_MS, ZONE, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the policy or a request to another host."""
    opened = browser.new_page(viewport=DESKTOP, timezone_id=ZONE)
    opened.set_default_timeout(PATIENCE_MS)
    faults = []

    def on_console(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    opened.on("console", on_console)
    opened.on("pageerror", faults.append)
    opened.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
    yield opened
    opened.close()
    assert faults == []
