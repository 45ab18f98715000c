"""Real jobs on a real daemon, watched and steered from Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    MARKUP,
    assert_markup_stayed_text,
    listening_deployment,
    region,
    sign_in,
)
from tests.support.deployment import COUNTER, POOL_A, POOL_B, local_pools
from tests.support.webhook_receiver import WebhookReceiver

pytestmark = pytest.mark.system


def tab_to(page, control):
    expect(control).to_be_visible()
    for _ in range(40):
        if control.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {control}")


def test_a_job_is_followed_through_an_eviction_and_a_page(page, tmp_path):
    with (
        WebhookReceiver() as receiver,
        listening_deployment(
            tmp_path, providers=local_pools(1, 0), alerts=[{"type": "webhook", "url": receiver.url}]
        ) as deployment,
    ):
        sign_in(page, deployment)
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        expect(page.get_by_text("No open alerts")).to_be_visible()
        job = deployment.submit(
            name=MARKUP,
            run=f"echo '{MARKUP}'\n{COUNTER}",
            envs={"FINISH": str(tmp_path / "finish")},
            policy={"page_after": "1s"},
        )
        page.get_by_role("link", name=MARKUP).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
        expect(page.get_by_role("log")).to_contain_text(f"{MARKUP}\nattempt 1 starts at step 0")
        expect(page.locator(".mark.checkpoint").first).to_be_visible()
        assert_markup_stayed_text(page)

        deployment.set_capacity(POOL_A, 0)
        expect(page.locator(".mark.notice")).to_be_visible()
        page.get_by_role("link", name="Fleet").click()
        alert = page.get_by_role("article", name="No capacity")
        for fact in (MARKUP, f"{POOL_B} spot no capacity", "Spent so far$", f"status {job}"):
            expect(alert).to_contain_text(fact)
        expect(alert).to_contain_text(re.compile(r"Last checkpoint\d.* ago"))
        expect(page).to_have_title(re.compile(r"^\(1\) Fleet"))
        assert_markup_stayed_text(page)

        alert.get_by_role("link", name=MARKUP).click()
        expect(alert).to_be_visible()
        deployment.set_capacity(POOL_B, 1)
        expect(page.get_by_role("log")).to_contain_text("attempt 2 starts at step")
        expect(alert).to_be_hidden()
        deployment.finish()
        expect(region(page, "Timeline").locator("td .badge")).to_have_text(["evicted", "succeeded"])
        expect(page.locator(".lane code")).to_have_text([POOL_A, POOL_B])
        assert page.get_by_role("log").inner_text().count("attempt 1 starts") == 1

        page.get_by_label("Part of the log").select_option("2")
        expect(page.locator(".log .source")).to_have_text(["attempt 2"])
        page.get_by_role("link", name="Alerts").click()
        expect(region(page, "Resolved")).to_contain_text(MARKUP)
        page.get_by_role("link", name="Pools").click()
        expect(page.get_by_role("row").filter(has_text=POOL_A)).to_contain_text(
            re.compile(r"\$0\.90/h.*/h1 in \d")
        )
        assert receiver.alerts("alert.firing", "no_capacity")


def test_a_failed_job_shows_its_error_as_text_and_the_end_of_a_long_log(page, tmp_path):
    with listening_deployment(tmp_path) as deployment:
        bar = r"printf 'epoch 1%%\repoch 50%%\r\033[32mepoch 100%%\033[0m\r\n'"
        job = deployment.submit(run=f"seq 500000; {bar}; echo '{MARKUP}' >&2; exit 3")
        deployment.wait_ended(job, "failed")
        sign_in(page, deployment, f"jobs/{job}")

        quote = page.get_by_role("article", name="Job failed").locator("pre")
        expect(quote).to_contain_text(f"500000\nepoch 100%\n{MARKUP}")
        expect(region(page, "Events")).to_contain_text(MARKUP)
        log = page.get_by_role("log")
        expect(log).to_contain_text(MARKUP)
        assert log.text_content().endswith(f"500000\nepoch 100%\n{MARKUP}\n")
        assert len(log.text_content()) < 400_000
        assert log.evaluate("e => e.scrollHeight - e.scrollTop - e.clientHeight") < 2
        expect(region(page, "Log")).to_contain_text(f"supervisorctl logs {job}")
        assert_markup_stayed_text(page)


def test_a_drill_and_a_cancel_need_only_the_keyboard_and_ask_first(page, tmp_path):
    with listening_deployment(tmp_path) as deployment:
        job = deployment.submit_counter(name=MARKUP)
        deployment.wait_checkpoint(job)
        sign_in(page, deployment)
        press, dialog = page.keyboard.press, page.get_by_role("dialog")
        tab_to(page, page.get_by_role("link", name=MARKUP))
        press("Enter")

        cancel = page.get_by_role("button", name="Cancel job")
        tab_to(page, cancel)
        press("Enter")
        expect(dialog).to_contain_text(MARKUP)
        assert_markup_stayed_text(page)
        press("Enter")
        expect(dialog).to_be_hidden()
        expect(cancel).to_be_focused()
        assert deployment.status(job)["state"] == "running"

        for key in ("Shift+Tab", "Enter", "Shift+Tab", "ArrowDown"):
            press(key)
        expect(dialog.get_by_label("Without warning")).to_be_checked()
        tab_to(page, dialog.get_by_role("button", name="Evict the machine"))
        press("Enter")
        expect(page.get_by_role("status")).to_have_text("The drill has begun")
        deployment.wait_running(job, attempt=2)
        assert deployment.events(job, "drill")
        expect(page.locator(".mark.death").first).to_be_visible()

        tab_to(page, cancel)
        for key in ("Enter", "Tab", "Enter"):
            press(key)
        expect(page.locator(".heading .badge")).to_have_text("cancelled")
        expect(page.get_by_role("heading", level=1)).to_be_focused()
        deployment.wait_ended(job, "cancelled")


def test_a_group_is_listed_opened_and_cancelled_whole(page, tmp_path):
    with listening_deployment(tmp_path, providers=local_pools(0)) as deployment:
        group = deployment.submit(name=MARKUP, run="true", array=3)
        deployment.submit(name="outsider", run="true")
        sign_in(page, deployment, "groups")

        page.get_by_role("link", name=MARKUP).click()
        expect(region(page, "Jobs").locator("tbody .badge")).to_have_text(["pending"] * 3)
        page.get_by_role("button", name="Cancel group").click()
        page.get_by_role("button", name="Cancel the group").click()

        expect(region(page, "Jobs").locator("tbody .badge")).to_have_text(["cancelled"] * 3)
        assert deployment.status(group)["members"] == {"cancelled": 3}
        assert deployment.status("outsider")["state"] == "pending"
        assert_markup_stayed_text(page)
