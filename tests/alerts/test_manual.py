import json
import re
from pathlib import Path

from supervisor.core.conditions import SEVERITY, Kind
from tests.alerts.parts import condition, message, target
from tests.support.webhook_receiver import WebhookReceiver

MANUAL = (Path(__file__).parents[2] / "docs" / "alerts.md").read_text()


def payload_shown(type):
    shown = map(json.loads, re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL))
    return next(payload for payload in shown if payload["type"] == type)


def test_every_kind_has_a_runbook_entry_with_its_severity_and_a_command():
    runbook = MANUAL.partition("\n## Runbook\n")[2]
    entries = dict(entry.split("\n\n", 1) for entry in runbook.split("\n### ")[1:])
    assert set(entries) == set(SEVERITY) == set(Kind.__args__)
    for kind, text in entries.items():
        assert text.startswith(f"{SEVERITY[kind].capitalize()}. "), kind
        assert re.search(r"`supervisorctl\s", text), kind


def test_the_payload_shown_has_the_keys_that_are_sent():
    shown = payload_shown("alert.firing")
    with WebhookReceiver() as receiver:
        target(type="webhook", url=receiver.url).send(message([condition()]))
    [sent] = receiver.messages
    assert (list(shown), list(shown["data"])) == (list(sent), list(sent["data"]))
