"""A real service's page, through a drill, an update that fails, and its cancel."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    PHONE,
    listening_deployment,
    region,
    sign_in,
)
from tests.support.deployment import POOL_A, POOL_B, local_pools

pytestmark = pytest.mark.system

# A server starts only while the file $GO exists.
RUN = """
until [ -e "$GO" ]; do sleep 0.1; done
exec python3 -m http.server --bind 127.0.0.1 "$SPOT_PORT"
"""


def test_the_page_follows_the_replicas(page, tmp_path):
    go = tmp_path / "go"
    go.touch()
    service = {"replicas": 2, "on_demand_base": 1, "availability": "1%"}
    file = {"name": "chat", "run": RUN, "envs": {"GO": str(go)}, "service": service}
    providers = local_pools(4, 4, notice="10m")
    with listening_deployment(tmp_path, providers=providers) as deployment:
        job = deployment.submit(**file)
        sign_in(page, deployment, "groups")
        page.get_by_role("link", name="chat").click()
        readiness, replicas = region(page, "Readiness"), region(page, "Replicas")
        expect(readiness).to_contain_text("2 of 2 ready")
        expect(region(page, "Endpoint")).to_contain_text(deployment.status(job)["endpoint"])
        for words in (POOL_A, POOL_B, "on-demand", "spot"):
            expect(replicas.locator('td[data-label="Pool"]', has_text=words)).to_have_count(1)

        go.unlink()
        page.get_by_role("button", name="Run a drill").click()
        expect(page.get_by_role("dialog")).to_contain_text("serves on while another starts")
        page.get_by_role("button", name="Evict the machine").click()
        expect(replicas.locator(".badge")).to_have_count(3)
        for state in ("ready", "under notice", "starting"):
            expect(replicas.locator(".badge").get_by_text(state, exact=True)).to_be_visible()
        expect(readiness).to_contain_text("2 of 2 ready")
        go.touch()
        expect(replicas.locator(".badge")).to_have_text(["ready", "ready"])
        expect(region(page, "Recently ended").locator("tbody tr")).to_have_count(1)

        broken = file | {"run": "exit 3"}
        deployment.call("POST", f"/v1/jobs/{job}/update", {"job": broken})
        expect(readiness).to_contain_text("Version 2 is replacing version 1")
        expect(readiness).to_contain_text("The last update failed. Version 1 stays")
        expect(region(page, "Recently ended").get_by_text("crashed")).to_have_count(3)
        alert = page.get_by_role("article", name="Service update stopped")
        # The whole service's: on-demand, and spot in either pool.
        expect(alert).to_contain_text(re.compile(r"\$3\.[67]0/h"))

        page.set_viewport_size(PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        replicas.get_by_role("link").first.click()
        expect(page.get_by_role("button", name="Run a drill")).to_be_visible()
        expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
        expect(page.locator(".track .unsaved")).to_have_count(0)
        page.get_by_role("link", name="in a service").click()

        page.get_by_role("button", name="Cancel service").click()
        page.get_by_role("button", name="Cancel the service").click()
        expect(replicas).to_contain_text("No replica")
        expect(region(page, "Endpoint")).to_contain_text("refuses requests")
