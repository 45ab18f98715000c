"""Draws docs/dashboard.png from an invented fleet: python -m tests.dashboard.picture"""

import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.support import staged_fleet
from tests.support.browser import chromium, listening_deployment, sign_in

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    deployment = listening_deployment(Path(folder), name="prod", timing={"heartbeat": "10m"})
    with staged_fleet.store(deployment, staged_fleet.working_day()):
        page = browser.new_page(viewport={"width": 1280, "height": 960})
        sign_in(page, deployment)
        for text in ("What to do", "Money saved", "llama-8b-pretrain", "waiting since"):
            expect(page.get_by_text(text)).to_be_visible()
        page.screenshot(path=Path(__file__).parents[2] / "docs/dashboard.png")
