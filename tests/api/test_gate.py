"""Connections that are not HTTP requests, and each caller's share of the daemon."""

import asyncio

import pytest
from starlette.responses import Response

from supervisor.api.gate import MAX_UNANSWERED, Gate
from supervisor.daemon.state.roster import User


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


class Known:
    """In place of `Users`, whose own tests have a real Redis."""

    def last_known(self, token):
        name = token.removeprefix("spot_")
        known = User(name=name, admin=False, token_sha256="", created_at=0, created_by="")
        return known if name in ("ada", "bob") else None

    holder = last_known


async def status_of(gate, token, path="/v1/jobs"):
    sent = []

    async def send(message):
        sent.append(message)

    headers = [(b"authorization", f"Bearer {token}".encode())]
    scope = {"type": "http", "path": path, "headers": headers, "server": ("127.0.0.1", 8470)}
    await gate(scope, None, send)
    return sent[0]["status"]


@pytest.mark.parametrize("greedy", ["spot_ada", "spot_nobody"])
def test_nobody_uses_up_another_s_allowance(greedy):
    async def story():
        gate = Gate(Response(), "token", Known(), 0.001)
        assert 429 in [await status_of(gate, greedy) for _ in range(3)]
        assert [await status_of(gate, token) for token in ("spot_bob", "token")] == [200, 200]

    asyncio.run(story())


def test_one_user_s_slow_requests_leave_room_for_the_others():
    async def story():
        go_on = asyncio.Event()

        async def application(scope, receive, send):
            if scope["path"] == "/slow":
                await go_on.wait()
            await Response()(scope, receive, send)

        gate = Gate(application, "token", Known(), 0)
        slow = asyncio.gather(
            *(status_of(gate, "spot_ada", "/slow") for _ in range(MAX_UNANSWERED))
        )
        await asyncio.sleep(0)
        assert [await status_of(gate, token) for token in ("spot_ada", "spot_bob")] == [429, 200]
        go_on.set()
        assert set(await slow) == {await status_of(gate, "spot_ada")} == {200}

    asyncio.run(story())
