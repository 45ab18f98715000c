"""Failed sweeps, a drought and a low budget, as the person on call meets them."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from tests.support import staged_fleet
from tests.support.browser import (
    MARKUP,
    PHONE,
    TABLET,
    assert_markup_stayed_text,
    listening_deployment,
    region,
    sign_in,
)
from tests.support.troubled_fleet import BAD_VALUE, LONG_NAME, OUT_OF_MEMORY, bad_day
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    deployment = listening_deployment(tmp_path_factory.mktemp("bad"), timing={"heartbeat": "10m"})
    with staged_fleet.store(deployment, itertools.chain(staged_fleet.working_day(), bad_day())):

        def counts():
            return sorted(alert["job_count"] for alert in deployment.get("/v1/alerts"))

        wait_for(lambda: counts() == [1, 2, 3, 14], lambda: f"four alerts, not {counts()}")
        yield deployment


def test_a_members_values_are_shown_wherever_it_is_named(page, staged):
    values = "LR=3e-4 SEED=2"
    sign_in(page, staged, "groups/gcauses")
    expect(region(page, "Jobs").locator(".values").last).to_have_text(values)
    expect(page.get_by_role("article").locator(".values").last).to_have_text(values)

    page.goto(f"{staged.url}#/jobs/gcausesm2")
    expect(page.locator(".heading .values")).to_have_text(values)
    page.goto(f"{staged.url}#/fleet?search=seed%3D2&owner=ana")
    expect(region(page, "Jobs").locator(".values")).to_have_text([values])
    assert values in staged.ctl("status", "gcausesm2").stdout


def test_each_cause_of_failure_is_given_by_its_exception_line(page, staged):
    sign_in(page, staged, "groups/gcauses")

    causes = page.get_by_role("article", name="Job failed").locator(".one-cause")
    expect(causes.locator(".cause")).to_contain_text([OUT_OF_MEMORY, BAD_VALUE])
    expect(causes.first.get_by_role("link")).to_have_count(2)
    expect(causes.last.locator(".values")).to_have_text(["LR=3e-4 SEED=2"])
    expect(region(page, "Jobs").get_by_role("row").last).to_contain_text(BAD_VALUE)


def test_a_groups_budget_is_set_against_what_the_whole_group_has_spent(page, staged):
    sign_in(page, staged, "jobs/gbudgetm3")
    spent, left = r"\$26\.[12]\d", r"\$5\.[78]\d"

    card = page.get_by_role("article", name="Budget running low")
    expect(card).to_contain_text(re.compile(rf"Spent so far{spent}Budget left{left} of \$32\.00"))
    cost = region(page, "Cost")
    expect(cost).to_contain_text(
        re.compile(rf"group has spent {spent} of \$32\.00, and has {left}")
    )
    expect(cost.locator(".row span:first-child")).to_have_text(["Spent", "On-demand"])

    page.get_by_role("link", name="in a group").click()
    expect(cost).to_contain_text(re.compile(rf"Budget\$32\.00{left} of the budget is left"))


def test_a_groups_page_gives_its_own_stake_in_a_drought_that_it_shares(page, staged):
    sign_in(page, staged, "groups/gdrought")

    card = page.get_by_role("article", name="No capacity")
    for fact in ("Spent so far$8.70", "supervisorctl status gdrought", "also covers 1 other job"):
        expect(card).to_contain_text(fact)
    expect(card).not_to_contain_text(re.compile("whisper|t6zj3bhm"))


def test_a_job_that_has_outrun_its_estimate_claims_no_progress_and_no_time_to_spare(page, staged):
    sign_in(page, staged, "fleet?search=outran")
    row = region(page, "Jobs").get_by_role("row").last
    expect(row.locator('[data-label="Progress"]')).to_have_text("past its estimatefinish unknown")

    row.get_by_role("link", name="outran").click()
    pace = region(page, "Pace")
    expect(pace).to_contain_text(re.compile("Finish unknown.*outrun its estimate"))
    expect(pace).not_to_contain_text(re.compile("100%|to spare|Done by"))


def test_every_event_is_reached_by_paging_and_checkpoints_are_folded(page, staged):
    sign_in(page, staged, "jobs/eventful")
    events = region(page, "Events")
    older, notices = events.get_by_role("link", name="Older"), []

    for newest in (149, 99, 49):
        expect(events.locator('[data-kind="notice"] span').first).to_have_text(f"notice {newest}")
        notices += events.locator('[data-kind="notice"] span').all_inner_texts()
        older.click()
    expect(events.get_by_role("listitem")).to_contain_text(["submitted as long-lived"])
    expect(older).to_be_hidden()
    assert notices == [f"notice {n}" for n in reversed(range(150))]

    events.get_by_role("link", name="Newest").click()
    expect(events.get_by_text("committed step-596")).to_be_hidden()
    events.get_by_text("4 checkpoints; the last committed step-599").click()
    expect(events.get_by_text("committed step-596")).to_be_visible()

    page.goto(f"{staged.url}#/jobs/k7d2mq4x")
    expect(events).to_contain_text("Earlier events are no longer kept")


def test_on_a_phone_cards_fold_lists_expand_and_a_name_keeps_its_index(page, staged):
    page.set_viewport_size(PHONE)
    sign_in(page, staged)
    expect(page.get_by_role("article")).to_have_count(2)
    expect(page.get_by_text("Money saved")).to_be_visible()
    assert region(page, "Jobs").bounding_box()["y"] < PHONE["height"]

    page.goto(f"{staged.url}#/groups/gshards")
    card = page.get_by_role("article", name="Job failed")
    card.get_by_role("heading", name="Job failed").click()
    expect(card.get_by_role("link")).to_have_count(3)
    card.get_by_text("and 11 more").click()
    expect(card.get_by_role("link")).to_have_count(14)

    page.goto(f"{staged.url}#/groups/gcauses")
    names = region(page, "Jobs").locator("a.name")
    expect(names).to_have_text([re.compile(f"^{LONG_NAME[:20]}.*….*-{n}$") for n in range(3)])


def test_a_card_gives_the_time_and_next_steps_and_can_be_acknowledged(page, staged):
    sign_in(page, staged, "alerts")
    drought = page.get_by_role("article", name="No capacity")
    expect(drought).to_contain_text(re.compile(r"since .*\d\d:\d\d:\d\d, for \d+m"))
    expect(drought).to_contain_text("--on-demand-after")
    expect(drought).to_contain_text("no target to page")
    drought.get_by_role("button", name="Acknowledge").click()
    expect(drought).to_contain_text("Acknowledged by admin at")

    # A job of its own, since the acknowledged alert leaves the page that the other tests read.
    job = staged.submit(name="typo", run="exit 1")
    failure = page.get_by_role("article", name="Job failed").filter(has_text="typo")
    expect(failure).to_contain_text(f"supervisorctl resume {job} FILE")
    expect(failure).not_to_contain_text("its last checkpoint")
    expect(page).to_have_title(re.compile(r"^\(5\)"))
    failure.get_by_role("button", name="Acknowledge").click()
    expect(region(page, "Acknowledged")).to_contain_text("typo")
    expect(page).to_have_title(re.compile(r"^\(4\)"))


def test_a_removed_job_says_that_its_log_is_gone(page, staged):
    sign_in(page, staged, "jobs/removed1")
    expect(region(page, "Log")).to_contain_text("The log was removed")
    expect(page.get_by_role("log")).to_be_hidden()


def test_labels_values_and_metric_names_stay_text(page, staged):
    sign_in(page, staged, "jobs/markup01")
    expect(page.get_by_role("figure")).to_contain_text([f"{MARKUP}1.5", "__proto__2.5"])
    expect(page.locator(".heading .values")).to_have_attribute("title", f"PROMPT={MARKUP}")
    assert_markup_stayed_text(page)

    page.get_by_title(f"Labelled note={MARKUP}").click()
    expect(region(page, "Jobs").locator("a.name")).to_have_text([MARKUP])
    assert_markup_stayed_text(page)
    page.goto(f"{staged.url}#/costs?by=label:note")
    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    assert_markup_stayed_text(page)


def test_every_view_fits_a_phone_and_a_tablet(page, staged):
    sign_in(page, staged)
    for view, sign in {
        "fleet": "sdxl-lora",
        "alerts": "Budget running low",
        "groups": "lr-sweep",
        "groups/g2fa8rwe": "LR=1e-5",
        "groups/gcauses": "SEED=1",
        "jobs/k7d2mq4x": "committed",
        "jobs/markup01": "__proto__",
        "costs": "Work lost",
        "pools": "local/a/small",
        f"jobs/{'x' * 200}": "Nothing has this id",
    }.items():
        page.goto(f"{staged.url}#/{view}")
        expect(page.locator("main:not([aria-busy])")).to_contain_text(sign)
        for size in (PHONE, TABLET, {"width": 901, "height": 700}, {"width": 1051, "height": 700}):
            page.set_viewport_size(size)
            assert page.evaluate("document.documentElement.scrollWidth") == size["width"], view
