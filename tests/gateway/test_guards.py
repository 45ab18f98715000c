"""Who is kept out, and that a visit's trouble stays its own. Real agents, on loopback."""

import asyncio
import socket
import time
from pathlib import Path

import psutil
import pytest
from structlog.testing import capture_logs

from supervisor.gateway import server
from supervisor.gateway.exchange import Exchange
from supervisor.gateway.tunnels import Unreachable
from tests.support.agents import Rig
from tests.support.visitors import PINNED, RunningGateway, announce, mailbox, own_key
from tests.support.waiting import wait_for
from workers.storage import tickets, visits
from workers.storage.sealing import derive_job_key
from workers.storage.tickets import Machine

pytestmark = pytest.mark.system

TRAINER = "echo training; sleep 1000"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with RunningGateway(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def pair(tmp_path_factory, gateway):
    """A job's two machines. The first has a tunnel."""
    with Rig(tmp_path_factory.mktemp("pair")) as rig:
        rig.submit(TRAINER)
        first, second = rig.boot(**PINNED), rig.boot(**PINNED)
        gateway.invite(rig, first)
        gateway.tunnel(rig, first)
        yield rig, first, second


def test_a_ticket_admits_its_own_key_and_no_other(gateway, pair):
    rig, machine, _ = pair
    assert gateway.ssh(rig, machine, "echo $SPOT_JOB_ID").stdout == f"{rig.job}\n"

    done = gateway.ssh(rig, machine, "touch intruded", key=gateway.key("another"))

    assert "Permission denied" in done.stderr
    assert not (machine.workdir / "intruded").exists()


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [({"lasts_s": -1}, "has expired"), ({"secrets_key": "other"}, "not this deployment's")],
)
def test_a_bad_ticket_is_refused_by_the_gateway_and_by_the_machine(gateway, pair, flaw, reason):
    rig, machine, _ = pair
    ticket = gateway.ticket(rig, machine, **flaw)

    assert reason in gateway.answer_to(f"visit {ticket}")
    with pytest.raises(Unreachable, match=reason):
        gateway.call(gateway.tunnel(rig, machine).open_visit(ticket))


def test_a_machine_refuses_its_neighbours_ticket(gateway, pair):
    rig, machine, neighbour = pair
    with pytest.raises(Unreachable, match="another machine"):
        gateway.call(gateway.tunnel(rig, machine).open_visit(gateway.ticket(rig, neighbour)))


def test_a_tunnel_reaches_a_port_on_the_machines_loopback(gateway, pair):
    async def ask(tunnel):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            exchange = Exchange(tunnel, port, is_head=False)
            await exchange.send(b"", b"")
            with listener.accept()[0] as line:
                line.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npong")
            answer = await exchange.read()
            exchange.close()
        with pytest.raises(Unreachable):
            await tunnel.connect(port, exchange)
        return answer

    assert gateway.call(ask(gateway.tunnel(*pair[:2]))) == b"pong"


def test_idle_and_garbled_connections_keep_nobody_out(gateway, pair, monkeypatch):
    monkeypatch.setattr(server, "MAX_STRANGERS", 4)
    idle = [socket.create_connection(("127.0.0.1", gateway.port), 60) for _ in range(8)]
    for junk in ("", "get / HTTP/1.1", "agent ../x y", "x" * 5000):
        assert gateway.answer_to(junk) == ""
    assert gateway.answer_to("visit ä.b.c").startswith("no the ticket")

    assert gateway.ssh(*pair[:2], "true").returncode == 0
    for line in idle:
        line.close()


def test_an_agent_cannot_pose_as_another_jobs(gateway, pair, tmp_path):
    victims, victim, _ = pair
    true_tunnel = gateway.tunnel(victims, victim)
    with Rig(tmp_path, job=victims.job) as rig, capture_logs() as logs:
        rig.job_key = derive_job_key("secrets-key", "the-impostors-own-job")
        rig.submit(TRAINER)
        impostor = rig.boot(**PINNED)
        assert impostor.instance == victim.instance
        gateway.invite(rig, impostor)

        wait_for(lambda: any("that machine's key" in each.get("why", "") for each in logs), logs)

        assert gateway.tunnel(victims, victim) is true_tunnel


def test_an_agent_refuses_a_gateway_that_its_boot_data_does_not_name(gateway, tmp_path):
    with Rig(tmp_path, job="job-2") as rig, capture_logs() as logs:
        rig.submit(TRAINER)
        machine = rig.boot(**PINNED | {"gateway_key": tickets.gateway_key("other").public})
        gateway.invite(rig, machine)

        wait_for(lambda: any("Permission denied" in each.get("why", "") for each in logs), logs)

        assert gateway.gateway.tunnels.get(Machine(rig.job, machine.instance)) is None


def test_only_a_fresh_order_for_this_machine_runs_and_only_once(pair):
    rig, neighbour, machine = pair
    box, ran = mailbox(rig, machine), machine.workdir / "ran"

    def order(run, into=box, lasts_s=600):
        command = ("sh", "-c", f"echo {run} >> {ran}")
        box.put(visits.pulse_name(run), visits.Pulse(read=0, until=time.time() + 600))
        into.put(
            visits.ORDERS + run, visits.Order(command=command, expires_at=time.time() + lasts_s)
        )
        return Path(rig.bucket.url, into.prefix, visits.ORDERS, run)

    def carry_out(run):
        path = order(run)
        announce(rig, machine)
        wait_for(lambda: ran.exists() and run in ran.read_text(), machine.agent_output)
        return path

    def expect_refusal(text):
        announce(rig, machine)
        wait_for(lambda: text in machine.agent_output(), machine.agent_output)

    genuine = carry_out("genuine")

    order("forged", visits.Mailbox(rig.bucket, Machine(rig.job, machine.instance), "other-key"))
    expect_refusal("orders/forged' is not sealed")
    order("stale", lasts_s=-1)
    expect_refusal("orders/stale has expired")
    genuine.with_name("renamed").write_bytes(genuine.read_bytes())
    expect_refusal("orders/renamed' is not sealed")
    elsewhere = visits.Mailbox(rig.bucket, Machine(rig.job, "i-9"), own_key(rig, machine))
    order("moved", elsewhere).rename(genuine.with_name("moved"))
    expect_refusal("orders/moved' is not sealed")
    machine.kill()
    machine.start()
    expect_refusal("orders/genuine has been run before")

    carry_out("last")
    assert ran.read_text().split() == ["genuine", "last"]
    assert not (neighbour.workdir / "ran").exists()


def test_a_command_is_killed_when_its_pulse_runs_out(pair):
    rig, machine, _ = pair
    box, far = mailbox(rig, machine), time.time() + 600
    box.put(visits.pulse_name("left"), visits.Pulse(read=0, until=far))
    box.put(visits.ORDERS + "left", visits.Order(command=("sleep", "7104"), expires_at=far))
    announce(rig, machine)
    wait_for(lambda: machine.processes("7104"), "the command")

    box.put(visits.pulse_name("left"), visits.Pulse(read=0, until=time.time()))

    wait_for(lambda: not machine.processes("7104"), "it to be killed")


def test_a_tunnel_is_there_only_when_asked_and_its_death_spares_the_job(gateway, tmp_path):
    with Rig(tmp_path, job="job-3") as rig:
        rig.submit(TRAINER)
        machine = rig.boot(env={"PYTHONPROFILEIMPORTTIME": "1"}, **PINNED)
        rig.assign(machine)
        rig.wait_log("training")
        [trainer] = machine.processes("1000")
        assert not machine.processes("workers.access")
        assert "workers.agent.visitors" in machine.agent_output()
        assert "asyncssh" not in machine.agent_output()

        gateway.invite(rig, machine)
        first = gateway.tunnel(rig, machine)
        machine.processes("workers.access")[0].kill()
        gateway.call(asyncio.wait_for(first.connection.wait_closed(), 60))
        assert gateway.ssh(rig, machine, "echo again").stdout == "again\n"

        announce(rig, machine, lasts_s=-1)
        wait_for(lambda: not machine.processes("workers.access"), "the tunnel to close")
        assert trainer.status() != psutil.STATUS_ZOMBIE
        assert machine.report().exit is None
