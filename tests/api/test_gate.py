"""Connections that are not HTTP requests."""

import asyncio

import pytest

from supervisor.api.gate import Gate


def connect(kind, headers=()):
    """What the gate sends back, when behind it is an application that accepts anything."""
    sent = []

    async def send(message):
        sent.append(message["type"])

    async def application(_scope, _receive, send):
        await send({"type": "accepted"})

    scope = {"type": kind, "path": "/v1/jobs", "headers": headers, "server": ("127.0.0.1", 8470)}
    asyncio.run(Gate(application, "token", None, 0)(scope, None, send))
    return sent


def test_a_websocket_request_with_no_token_is_refused():
    assert connect("http", [(b"authorization", b"Bearer token")]) == ["accepted"]
    assert connect("websocket") == ["websocket.close"]


def test_a_kind_of_connection_that_the_gate_does_not_know_is_refused():
    with pytest.raises(ValueError, match="webtransport"):
        connect("webtransport")
