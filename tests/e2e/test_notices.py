"""Real jobs end, crash and are acknowledged, with a real daemon that is killed on the way."""

import pytest

from tests.support.deployment import Deployment
from tests.support.waiting import wait_for
from tests.support.webhook_receiver import WebhookReceiver

pytestmark = pytest.mark.system

# As wandb does, it prints a good deal after the traceback.
TRAINER = """python3 - <<'END'
import atexit, os
atexit.register(lambda: print("wandb: Synced 5 files\\n" * 30))
if os.environ["LR"] == "1":
    {}["lr"]
if os.environ["LR"] == "2":
    raise FloatingPointError("the loss is nan")
END
"""


def test_a_sweep_pages_each_cause_is_acknowledged_and_is_announced_across_a_kill(tmp_path):
    with WebhookReceiver() as pager, WebhookReceiver() as chat:
        targets = [
            {"type": "webhook", "url": pager.url, "severities": ["critical"]},
            {"type": "webhook", "url": chat.url, "severities": [], "notify": True},
        ]
        chat.fail()
        with Deployment(tmp_path, alerts=targets) as daemon:
            policy = {"notify": ["succeeded", "failed"], "page_after_failures": 1}
            group = daemon.submit(name="grid", run=TRAINER, sweep={"LR": [1, 2, 3]}, policy=policy)
            [page] = wait_for(lambda: pager.alerts("alert.firing"), "the page")
            assert sorted(cause["summary"].partition(": ")[2] for cause in page["causes"]) == [
                "FloatingPointError: the loss is nan",
                "KeyError: 'lr'",
            ]
            assert "by admin" in daemon.ctl("alerts", "ack", page["id"]).stdout
            wait_for(lambda: chat.requests, "a first try of the notice")

            daemon.kill()
            chat.recover()
            daemon.start()

            [notice] = wait_for(lambda: chat.messages, "the notice")
            assert (notice["type"], notice["data"]["id"]) == ("job.failed", group)
            assert notice["data"]["members"] == {"failed": 2, "succeeded": 1}
            assert notice["data"]["cost"] > 0
            assert len({request.headers["webhook-id"] for request in chat.requests}) == 1
            assert {message["type"] for message in pager.messages} == {"alert.firing"}

            shown = daemon.ctl("alerts").stdout
            assert all(words in shown for words in ("grid-1 LR=2", "by admin", "starts over"))
            digest = daemon.get("/v1/alerts/digest")
            assert (digest["items"], digest["cleared"]) == ([], 1)
            assert daemon.get("/v1/alerts/digest", cleared=True)["items"][0]["cleared"]
