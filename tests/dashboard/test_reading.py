"""What reading the dashboard is like: signing in, paging, filters, refreshes and outages."""

import itertools
import re
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.support import staged_fleet
from tests.support.browser import TOKEN, ZONE, listening_deployment, region, sign_in
from tests.support.deployment import local_pools

pytestmark = pytest.mark.system

RETIRED = re.compile("^Retired jobs")


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    deployment = listening_deployment(
        tmp_path_factory.mktemp("staged"), timing={"heartbeat": "10m"}
    )
    records = itertools.chain(staged_fleet.working_day(), staged_fleet.ended_jobs(120))
    with staged_fleet.store(deployment, records, retired_cost=500):
        yield deployment


def test_a_wrong_token_is_asked_for_again_and_a_right_one_lasts_until_signing_out(page, staged):
    page.goto(f"{staged.url}#/jobs/k7d2mq4x")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("did not accept that token")).to_be_visible()

    page.get_by_label("Token").fill(f" {TOKEN} ")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("llama-8b-pretrain")
    assert page.evaluate("localStorage.length") == 0

    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(page.get_by_label("Token")).to_be_focused()


def test_a_job_shows_its_saving_its_pace_and_its_lost_work(page, staged):
    sign_in(page, staged, "jobs/k7d2mq4x")

    expect(page.get_by_role("region", name="Cost")).to_contain_text("58% below on-demand")
    expect(page.get_by_role("region", name="Pace")).to_contain_text(
        re.compile("11h [89]m to spare")
    )
    expect(page.locator(".lane .sub")).to_have_text(["spot", "spot", "on-demand", "spot"])
    expect(page.locator(".mark.notice")).to_have_count(2)
    expect(page.locator('td[data-label="Version"]')).to_have_text(["v1"] * 4 + ["v2"])
    expect(page.locator('td[data-label="Lost work"]').nth(1)).to_have_text("21m")
    lost, track = (page.locator(s).nth(1).bounding_box() for s in (".span.wasted", ".track"))
    assert lost["width"] / track["width"] == pytest.approx(21.5 / 60 / 23, rel=0.05)


@pytest.mark.parametrize(
    ("typed", "found"),
    [("jobs/lr-sweep-0", "jobs/g2fa8rwem0"), ("groups/lr-sweep", "groups/g2fa8rwe")],
)
def test_a_name_in_the_address_leads_to_its_id(page, staged, typed, found):
    sign_in(page, staged, typed)
    expect(page).to_have_url(f"{staged.url}#/{found}")


def test_jobs_are_paged_filtered_and_searched(page, staged):
    sign_in(page, staged)
    names = region(page, "Jobs").locator("a.name")
    expect(names).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(names.first).to_have_text("run-38")

    page.get_by_role("link", name="Failed").click()
    expect(names).to_have_count(13)
    page.get_by_role("searchbox").press_sequentially("RUN-11")
    expect(names).to_have_text(["run-110"])
    expect(page.get_by_role("searchbox")).to_be_focused()

    page.reload()
    expect(names).to_have_text(["run-110"])
    expect(page.get_by_role("searchbox")).to_have_value("RUN-11")


def test_the_search_box_the_list_the_counts_and_the_address_agree_through_back(page, staged):
    sign_in(page, staged)
    box, names = page.get_by_role("searchbox"), region(page, "Jobs").locator("a.name")
    chips = page.get_by_role("navigation", name="Filter").get_by_role("link")

    chips.filter(has_text="Failed").click()
    box.press_sequentially("run-1")
    expect(names).to_have_text(["run-10", "run-100", "run-110"])
    expect(chips.locator("span")).to_have_text(["31", "0", "0", "3", "28", "0"])

    page.go_back()
    expect(page).to_have_url(f"{staged.url}#/?show=Failed")
    expect(box).to_have_value("")
    expect(names).to_have_count(13)
    expect(chips.first).to_have_text("All132")

    page.go_forward()
    expect(box).to_have_value("run-1")
    expect(names).to_have_count(3)
    page.get_by_role("link", name="Fleet").click()
    expect(box).to_have_value("")
    expect(names).to_have_count(50)


def test_back_returns_to_the_same_place_and_an_older_page_opens_at_its_top(page, staged):
    sign_in(page, staged, "fleet")
    far_down = page.get_by_role("link", name="run-30", exact=True)
    far_down.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    assert place > 1000

    far_down.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("run-30")
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(far_down).to_be_in_viewport()
    assert page.evaluate("scrollY") == place

    page.get_by_role("link", name="Older").click()
    expect(page.get_by_role("link", name="run-38", exact=True)).to_be_in_viewport()


def test_an_owner_or_a_label_narrows_the_list_and_the_totals(page, staged):
    sign_in(page, staged, "fleet")
    names, stats = page.locator("a.name"), page.locator(".stat")

    page.get_by_label("Owner").select_option("ana")
    expect(region(page, "Jobs").locator(names)).to_have_text(
        ["reward-model-v4", "llama-8b-pretrain"]
    )
    expect(stats.nth(1)).to_contain_text("$29.80/h")
    expect(page.get_by_text("leave out the jobs past timing.keep_history")).to_be_visible()
    page.get_by_role("link", name="stage=rlhf").click()
    expect(stats.nth(1)).to_contain_text("$9.40/h")
    expect(page).to_have_url(f"{staged.url}#/fleet?owner=ana&label=stage%3Drlhf")

    page.go_back()
    page.go_back()
    expect(page.get_by_label("Owner")).to_have_value("")
    expect(stats.nth(1)).to_contain_text("$30.18/h")


def test_costs_are_totalled_by_owner_or_label_and_lead_to_their_jobs(page, staged):
    sign_in(page, staged, "costs")
    rows = page.locator("tbody td.lead")
    expect(rows).to_have_text(["ana", "chen", "bo", "admin", RETIRED, "Total"])

    page.get_by_label("Total by").select_option("label:team")
    expect(rows).to_have_text(["llm", "No team", "speech", "search", RETIRED, "Total"])
    spent = staged.get("/v1/cost", label="team=speech")["total"]["cost"]
    expect(page.get_by_role("row").filter(has_text="speech")).to_contain_text(f"${spent:.2f}")
    page.get_by_role("link", name="search").click()
    expect(region(page, "Jobs").locator("a.name")).to_have_text(["embed-corpus"])


def test_a_sweep_lists_its_best_member_first(page, staged):
    sign_in(page, staged, "groups/g2fa8rwe")

    losses = page.locator('td[data-label="loss"]')
    expect(losses).to_have_text(["0.874", "0.912", "1.41", "1.92", "2.6", "\N{EN DASH}"])
    expect(page.locator("td .values").first).to_have_text("LR=1e-4 SEED=2")


def test_a_user_is_named_and_is_offered_actions_only_on_their_own_jobs(page, staged):
    token = staged.call("POST", "/v1/users", {"name": "ana"})["token"]
    sign_in(page, staged, "jobs/k7d2mq4x", token)
    cancel = page.get_by_role("button", name="Cancel job")
    expect(page.get_by_title("Signed in")).to_have_text("ana")
    expect(cancel).to_be_enabled()

    page.goto(f"{staged.url}#/jobs/t6zj3bhm")
    expect(page.get_by_text("Only bo or an admin may change it")).to_be_visible()
    expect(cancel).to_be_disabled()
    expect(page.get_by_role("article")).to_contain_text("owner or an admin may acknowledge")

    staged.call("DELETE", "/v1/users/ana")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_waiting_reason_gives_its_times_in_the_readers_zone(page, staged):
    reason = staged.status("t6zj3bhm")["reason"]
    in_utc = datetime.fromisoformat(re.search(r"since (\S+ \S+) UTC", reason)[1] + "Z")
    sign_in(page, staged, "jobs/t6zj3bhm")

    shown = page.get_by_text("waiting since")
    expect(shown).to_contain_text(f"{in_utc.astimezone(ZoneInfo(ZONE)):%H:%M:%S} (no capacity")
    expect(shown).not_to_contain_text("UTC")


def test_a_refresh_keeps_the_focus_and_the_selection(page, tmp_path):
    with listening_deployment(tmp_path, providers=local_pools(0)) as deployment:
        job = deployment.submit(name="first", run="true")
        sign_in(page, deployment)
        link, reason = page.get_by_role("link", name="first"), page.get_by_text("waiting since")
        reason.select_text()
        link.focus()
        selected = page.evaluate("String(getSelection())")
        assert selected.startswith("waiting since")

        deployment.submit(name="second", run="true")
        deployment.call("POST", f"/v1/jobs/{job}/cancel")
        expect(page.locator("tbody .badge")).to_have_text(["pending", "cancelled"])

        expect(link).to_be_focused()
        assert page.evaluate("String(getSelection())") == selected
        page.get_by_role("heading", level=1).click()
        expect(page.get_by_role("row").last).not_to_contain_text("waiting since")


def test_it_freezes_while_the_daemon_is_away_and_says_when_its_redis_is(
    page, tmp_path, redis_server
):
    deployment = listening_deployment(tmp_path, redis=redis_server.url)
    with staged_fleet.store(deployment, staged_fleet.ended_jobs(1)):
        sign_in(page, deployment)
        calm, banner = page.get_by_text("No open alerts"), page.get_by_role("alert")
        expect(calm).to_be_visible()
        expect(page.get_by_role("link", name="run-0")).to_be_visible()

        deployment.kill()
        expect(banner).to_contain_text(
            re.compile(r"cannot be reached\. This page is frozen as it was at \d")
        )
        expect(calm).to_be_hidden()
        expect(page.get_by_role("link", name="run-0")).to_be_visible()

        shown, address = page.locator("main").inner_text(), page.url
        assert "2d ago" in shown
        page.clock.set_system_time(time.time() + 3 * 86400)
        page.locator(".chips a", has_text="Succeeded").click(force=True)
        for _ in range(2):  # the second is asked for after the first has been drawn
            page.wait_for_event("requestfailed", lambda request: request.url.endswith("readyz"))
        assert (page.locator("main").inner_text(), page.url) == (shown, address)

        deployment.start()
        expect(banner).to_be_empty()
        expect(calm).to_be_visible()
        expect(page.get_by_role("row").last).to_contain_text("2d ago")

        redis_server.process.kill()
        expect(banner).to_contain_text("Redis does not answer")
        expect(calm).to_be_hidden()
