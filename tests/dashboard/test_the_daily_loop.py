"""Drills, cancels, crashes and droughts of real jobs, and what the page then says of them."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import listening_deployment, region, sign_in
from tests.support.deployment import POOL_A, POOL_B, local_pools
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver

pytestmark = pytest.mark.system

# Each goes on until the file $GO exists.
WAIT = 'until [ -e "$GO" ]; do sleep 0.1 || true; done'
SLOW_SAVER = f"""
save() {{ sleep 3; {WAIT}; cd "$CHECKPOINT_DIR"; printf x > tmp~; mv tmp~ state.pt; exit 0; }}
[ -n "$RESUME_FROM" ] && exit 0
trap save TERM
echo training
while :; do sleep 0.1 || true; done
"""
DIVERGING = """
for step in 1 2 3 4; do
  loss=$((10 * SPOT_ATTEMPT - step))
  [ $SPOT_ATTEMPT$step = 14 ] && loss=NaN
  echo "{\\"step\\": $step, \\"loss\\": $loss}" >> "$SPOT_METRICS_FILE"
done
[ $SPOT_ATTEMPT = 2 ]
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with listening_deployment(tmp_path_factory.mktemp("loop")) as started:
        yield started


@pytest.fixture
def go(tmp_path):
    yield tmp_path / "go"
    (tmp_path / "go").touch()


def test_saving_and_lost_work_are_separate_and_alike_in_the_table_and_on_the_card(
    page, deployment, go
):
    job = deployment.submit(run=SLOW_SAVER, envs={"GO": str(go)})
    sign_in(page, deployment, f"jobs/{job}")
    expect(page.get_by_role("log")).to_contain_text("training")
    drill = page.get_by_role("button", name="Run a drill")
    drill.click()
    page.get_by_role("button", name="Evict the machine").click()

    expect(page.get_by_text("saving and stopping in")).to_be_visible()
    expect(drill).to_be_hidden()

    go.touch()
    drilled = deployment.wait_ended(job)["attempts"][0]
    assert drilled["checkpointing_s"] > 2.5
    expect(page.get_by_text("no machine left")).to_be_visible()
    for column, label in (("Saving", "Saving"), ("Lost work", "Lost")):
        figure = page.locator(f'td[data-label="{column}"]').first.inner_text()
        expect(region(page, "Time").get_by_text(f"{label} {figure}", exact=True)).to_be_visible()
    expect(region(page, "Events")).to_contain_text("(1 byte)")


def test_a_cancel_counts_the_machines_that_are_shutting_down_until_none_is_left(
    page, deployment, go
):
    group = deployment.submit(run=f"trap '' TERM; echo deaf; {WAIT}", envs={"GO": str(go)}, array=3)
    sign_in(page, deployment, f"groups/{group}")
    for n in range(3):
        wait_for(lambda n=n: "deaf" in deployment.logs(f"{group}m{n}"), "a member to run")
    page.get_by_role("button", name="Cancel group").click()
    page.get_by_role("button", name="Cancel the group").click()

    expect(page.get_by_role("status")).to_have_text("Cancelled: 3 machines shutting down")
    expect(page.locator(".callout")).to_contain_text("3 machines shutting down")
    go.touch()
    expect(page.get_by_text("no machine left")).to_be_visible()
    expect(page.get_by_text("shutting down").and_(page.locator("main *"))).to_have_count(0)


def test_a_cancel_that_comes_too_late_says_so_and_an_error_keeps_its_id(page, deployment, go):
    job = deployment.submit(run=WAIT, envs={"GO": str(go)})
    sign_in(page, deployment, f"jobs/{job}")
    other = page.context.browser.new_page()
    sign_in(other, deployment, f"jobs/{job}")
    page.get_by_role("button", name="Cancel job").click()
    other.get_by_role("button", name="Run a drill").click()
    go.touch()
    deployment.wait_ended(job)

    page.get_by_role("button", name="Cancel the job").click()
    expect(page.get_by_role("status")).to_have_text("It had already ended: succeeded")
    other.get_by_role("button", name="Evict the machine").click()
    refusal = other.get_by_role("dialog").get_by_role("alert")
    expect(refusal).to_have_text(re.compile(f"^{job} has no machine to evict"))
    other.close()


def test_a_crashed_jobs_machine_is_kept_its_child_waits_and_its_curves_span_attempts(
    page, deployment
):
    job = deployment.submit(name="parent", run=DIVERGING, policy={"keep_failed": "20m"})
    child = deployment.submit(run="true", after=[job])
    sign_in(page, deployment, f"jobs/{child}")
    waits = page.locator(".callout")
    expect(waits).to_contain_text(re.compile("once these have succeeded.*parent.*failed"))

    waits.get_by_role("link", name="parent").click()
    expect(waits).to_contain_text(re.compile(rf"kept for a look until .*supervisorctl ssh {job}"))
    loss = page.get_by_role("figure", name="loss")
    expect(loss.locator("figcaption b")).to_have_text("NaN")
    page.get_by_role("button", name="Release the machine").click()
    page.get_by_role("button", name="Release it").click()
    expect(page.get_by_text("no machine left")).to_be_visible()

    deployment.call("POST", f"/v1/jobs/{job}/resume")
    deployment.wait_ended(job)
    page.reload()
    expect(loss.locator("figcaption b")).to_have_text("16")
    expect(loss.locator(".range span")).to_have_text(["19", "7"])
    expect(loss.locator("path.redone")).to_have_attribute("d", "M0 833h0L333 917L667 1000")
    expect(loss.locator("path.second")).to_have_attribute("d", "M0 0h0L333 83L667 167L1000 250")


@pytest.fixture(scope="module")
def scarce(tmp_path_factory):
    """No pool has room, and the webhook is down."""
    with WebhookReceiver() as receiver:
        receiver.fail()
        config = {
            "providers": local_pools(0, 0),
            "alerts": [{"type": "webhook", "url": receiver.url}],
        }
        with listening_deployment(tmp_path_factory.mktemp("scarce"), **config) as started:
            started.receiver = receiver
            yield started


def test_every_alert_says_whether_its_page_was_sent_and_a_resolved_one_opens(page, scarce):
    sign_in(page, scarce, "alerts")
    first = scarce.submit(name="first", run="true", policy={"page_after": "1s"})
    cards = page.get_by_role("article", name="No capacity")
    expect(cards).to_contain_text("Not delivered to")
    scarce.call("POST", f"/v1/jobs/{first}/cancel")
    resolved = region(page, "Resolved").get_by_role("article")
    expect(resolved).to_be_visible()
    second = scarce.submit(name="second", run="true", policy={"page_after": "1s"})

    expect(cards.locator(".delivery")).to_have_text(["page waiting"] * 2)
    expect(resolved.get_by_role("link", name="first")).to_be_hidden()
    resolved.get_by_role("heading", name="No capacity").click()
    expect(resolved.get_by_role("link", name="first")).to_be_visible()

    scarce.receiver.recover()
    expect(cards.locator(".delivery")).to_have_text(["page sent"] * 2)
    scarce.receiver.fail(400)
    scarce.call("POST", f"/v1/jobs/{second}/cancel")
    expect(resolved.locator(".delivery")).to_have_text(["page failed", "page sent"])


def test_a_pools_flag_is_true_now_and_its_refusal_shows_its_age(page, scarce, go):
    scarce.set_capacity(POOL_A, 1)
    holder = scarce.submit(run=WAIT, envs={"GO": str(go)})
    scarce.wait_running(holder)
    refused = scarce.submit(run="true")
    scarce.wait_until(refused, lambda job: f"{POOL_A} spot" in job["refusals"], "it was refused")
    sign_in(page, scarce, "pools")
    free, empty = (page.get_by_role("row").filter(has_text=pool) for pool in (POOL_A, POOL_B))
    expect(free.locator(".badge")).to_have_text("full")

    scarce.call("POST", f"/v1/jobs/{refused}/cancel")
    go.touch()
    expect(free.locator(".badge")).to_be_hidden()
    expect(free).to_contain_text(re.compile(r"refused \d.* ago: no capacity"))
    expect(empty.locator(".badge")).to_have_text("no capacity")
