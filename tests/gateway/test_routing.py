"""The gateway's choices that need no machine."""

import asyncio
import socket

import asyncssh
import pytest

from supervisor.daemon.state.roster import User
from supervisor.gateway import headers
from supervisor.gateway.directory import Directory, Sources, Unknown
from supervisor.gateway.replicas import Replica, Service
from workers.storage import tunnels
from workers.storage.bucket import BucketError
from workers.storage.replicas import Status
from workers.storage.services import Routing
from workers.storage.tickets import Machine


def service_with(**replicas):
    service = Service()
    for name, (state, requests) in replicas.items():
        replica = service.replicas[Machine(name, name)] = Replica(Machine(name, name), None)
        replica.status, replica.requests = Status(state=state, port=1), requests
    return service


@pytest.mark.parametrize(
    ("wanted", "tried", "picked"),
    [(2, "", "b"), (3, "", "c"), (2, "b", "a"), (2, "ab", "c"), (2, "abc", "c")],
)
def test_the_least_busy_is_picked_and_a_noticed_one_only_if_needed(wanted, tried, picked):
    service = service_with(
        a=("ready", 5), b=("ready", 3), c=("noticed", 1), d=("draining", 0), e=("unready", 0)
    )
    tried = [service.replicas[Machine(name, name)] for name in tried]
    assert service.pick(wanted, tried).machine.job == picked


@pytest.mark.parametrize(
    ("location", "becomes"),
    [
        ("/a?b", "/services/s1/a?b"),
        ("http://127.0.0.1:80/a", "/services/s1/a"),
        ("http://127.0.0.1:80", "/services/s1/"),
        ("http://localhost:80?a", "/services/s1/?a"),
        ("/services/s1/a", "/services/s1/a"),
        ("/services/s1", "/services/s1"),
        ("?page=2", "?page=2"),
        *((same, same) for same in ("a/b", "//example.com/a", "http://127.0.0.1:8000/a")),
    ],
)
def test_only_a_redirect_into_the_replica_is_rewritten(location, becomes):
    reply = headers.for_client([("location", location)], 80, "/services/s1")
    assert reply == [("location", becomes)]


def test_the_last_good_copy_serves_through_an_outage_and_none_is_no_refusal():
    ada = {"name": "ada", "admin": False, "created_at": 0, "created_by": "admin"}
    stored = {"old": User(**ada, token_sha256="old", removed_at=10)}
    outage = [True]

    def read(value):
        if outage:
            raise BucketError("down")
        return value

    async def go():
        routing = Routing(revision=1, replicas=2)
        directory = Directory(Sources(lambda: read(stored), lambda: "own", lambda _: read(routing)))
        assert not await directory.read_tokens()
        assert await directory.admits("own", "s1")
        for unknown in directory.admits("other", "s1"), directory.routing("s1"):
            with pytest.raises(Unknown):
                await unknown
        outage.clear()
        assert await directory.read_tokens()
        assert await directory.routing("s1") == routing
        outage.append(True)
        await asyncio.gather(directory.read_tokens(), directory.look_up("s1"))
        assert await directory.routing("s1") == routing
        assert not await directory.admits("other", "s1")
        # A ticket from after the removal is a new holder's of the name.
        assert [directory.was_removed("ada", since) for since in (9, 11)] == [True, False]

    asyncio.run(go())


def test_a_service_with_no_replica_is_forgotten_only_when_its_record_can_be_read_again():
    """Its replicas may all be dialling again, while the bucket is still out of reach."""
    routing, outage = Routing(revision=1, replicas=2), []

    def read(service):
        if outage:
            raise BucketError("down")
        return routing

    async def go():
        directory = Directory(Sources(routing=read))
        await directory.look_up("s1")
        outage.append(True)
        await directory._refresh("s1")
        assert await directory.routing("s1") == routing
        outage.clear()
        await directory._refresh("s1")
        assert directory.known_routing("s1") is None
        # A request that shares the read after which it is forgotten must not get a 404.
        assert await asyncio.gather(directory._refresh("s1"), directory.routing("s1")) == [
            None,
            routing,
        ]

    asyncio.run(go())


@pytest.mark.parametrize(
    ("token", "value", "is_kept"),
    [
        *(("a-token-of-some-length", form, False) for form in ("{}", "Bearer {}", "a=1; key={}")),
        ("json", "{}", False),
        ("json", "application/{}", True),
    ],
)
def test_no_header_that_holds_the_token_is_passed_on(token, value, is_kept):
    passed = headers.for_replica([("X-Any", value.format(token))], token, "peer", "/services/s1")
    assert ("X-Any" in dict(passed)) == is_kept


def test_a_tunnel_sends_no_empty_packets(monkeypatch):
    """It rests on a private method of asyncssh, so a new release must not undo it unnoticed."""
    kinds = []

    class Open(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    async def go():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
        key, options = asyncssh.generate_private_key("ssh-ed25519"), tunnels.SSH_OPTIONS
        anyone = {"known_hosts": None, "username": "x", "client_keys": None, "agent_path": None}
        server, client = await asyncio.gather(
            asyncssh.run_server(far, server_factory=Open, server_host_keys=[key], **options),
            asyncssh.run_client(near, **anyone, **options),
        )
        tunnels.send_no_decoys(client)
        monkeypatch.setattr(server, "log_received_packet", lambda kind, *_: kinds.append(kind))
        for _ in range(2):  # the first brings in what was sent before
            kinds.clear()
            with pytest.raises(asyncssh.ChannelOpenError):
                await client.open_connection("127.0.0.1", 1)
        client.abort()
        server.abort()

    asyncio.run(go())
    assert kinds == [90]  # the channel's opening
