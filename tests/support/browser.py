"""Headless Chromium from PATH, and a daemon that it can reach."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.deployment import Deployment
from tests.support.waiting import free_port

TOKEN = "dashboard-token"
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 740}
TABLET = {"width": 740, "height": 1000}
MARKUP = "<img src=x onerror=alert(1)><u>&amp;</u>"
PATIENCE_MS = 90_000
ZONE = "Asia/Kolkata"  # not UTC, nor a whole number of hours from it

expect.set_options(timeout=PATIENCE_MS)


def listening_deployment(folder, **config):
    address = f"127.0.0.1:{free_port()}"
    deployment = Deployment(folder, listen=address, token=TOKEN, **config)
    deployment.url = f"http://{address}/"
    return deployment


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )
        yield browser
        browser.close()


def sign_in(page, deployment, view="", token=TOKEN):
    page.goto(f"{deployment.url}#/{view}")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation", name="Views")).to_be_visible()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def assert_markup_stayed_text(page):
    assert page.locator("main img, main u, dialog img, dialog u").count() == 0
