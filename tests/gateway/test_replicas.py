"""Replicas that die, drain and fall ill, as the endpoint's clients and the daemon see them."""

import http.client
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from supervisor.gateway import replicas
from tests.support.serving import Service, error_of
from tests.support.waiting import free_port, wait_for

pytestmark = pytest.mark.system


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path) as service:
        yield service


def test_a_request_waits_for_the_first_replica_and_outlives_two_more(service):
    """One dies outright, and one vanishes with its connection open."""
    service.route(wait_s=120)
    connection = service.send("hold?until=a", "POST")
    service.serve(3)
    service.holder("a").kill()
    frozen = service.holder("a")
    for process in frozen.processes():
        process.send_signal(signal.SIGSTOP)
    wait_for(lambda: service.seen()[frozen.rig.job].is_avoided, "its silence to be noticed")
    assert frozen.rig.job not in service.answerers()
    last = service.holder("a")
    assert frozen.rig.job not in service.seen(), f"after {replicas.MISSES_TO_GIVE_UP} s"
    (last.workdir / "a").touch()
    reply = connection.getresponse()
    assert (reply.status, reply.headers["X-Replica"], reply.read()) == (200, last.rig.job, b"rest")


def test_a_replica_under_notice_serves_until_enough_others_are_ready(service):
    service.route(replicas=2)
    noticed, other = service.serve(2)
    noticed.evict(notice_s=600)
    service.wait_state(noticed, "noticed")
    assert service.answerers() == {noticed.rig.job, other.rig.job}
    assert noticed.wait_report(lambda report: report.notice).serving_at
    [replacement] = service.serve()
    assert service.answerers() == {replacement.rig.job, other.rig.job}

    # It stops by itself just before it is taken, so that its log and its report are stored.
    noticed.evict(notice_s=4)
    assert noticed.wait_exit().kind == "interrupted"
    assert noticed.report().serving_at is None


def test_a_stop_waits_for_the_requests_in_flight(service):
    [machine] = service.serve()
    service.route(wait_s=0.2)
    reply = service.ask("hold?until=a&first=one")
    machine.rig.stop()
    service.wait_state(machine, "draining")
    assert error_of(service.ask()) == (503, "no_replica")
    assert machine.wait_report(lambda report: not report.serving_at).exit is None
    (machine.workdir / "a").touch()
    assert reply.read() == b"onerest"
    assert machine.wait_exit().kind == "interrupted"

    # But only for so long. The reply has no length, so only the port shows that it was cut off.
    machine.rig.assign(machine)
    service.wait_state(machine, "ready")
    reply = service.ask("hold?until=b&first=one&unframed=1")
    machine.rig.stop(stop_grace_s=1)
    with pytest.raises(http.client.IncompleteRead):
        reply.read()
    machine.wait_exit()
    assert "drain_cut_short" in [note.kind for note in machine.report().notes]


def test_a_dying_servers_port_does_not_make_its_reply_look_whole(service):
    service.serve()
    with pytest.raises(http.client.IncompleteRead):
        service.ask("expire").read()


def test_an_unhealthy_replica_gets_no_requests_and_then_crashes(service):
    service.route(wait_s=0.2)
    [machine] = service.serve(unhealthy_after_s=4)
    (machine.workdir / "unhealthy").touch()
    service.wait_state(machine, "unready")
    (machine.workdir / "unhealthy").unlink()
    service.wait_state(machine, "ready")
    assert service.ask().status == 200
    (machine.workdir / "unhealthy").touch()
    service.wait_state(machine, "unready")
    assert error_of(service.ask()) == (503, "no_replica")
    ending = machine.wait_exit()
    assert ending.kind == "crashed"
    assert "unhealthy for 4 s; GET /health" in ending.detail
    assert "status 503" in ending.detail


def test_a_server_that_is_never_ready_or_exits_has_crashed(service):
    cases = {
        "was not ready within 1 s": service.start(run="sleep 1000", ready_within_s=1),
        "exited with code 0": service.start(run="true"),
    }
    for problem, machine in cases.items():
        ending = machine.wait_exit()
        assert (ending.kind, problem in ending.detail) == ("crashed", True), ending


def test_a_replica_never_takes_another_server_on_its_host_for_its_own(service):
    """Or its probe would pass, and its requests would go to that server."""
    [first], unbound = service.serve(), free_port()
    loading = service.start("s2", run="sleep 1000", port=unbound)
    loading.wait_report(lambda report: report.started_at)
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        ports = service.seen()[first.rig.job].status.port, unbound, stranger.getsockname()[1]
        machines = {port: service.start("s3", run="sleep 1000", port=port) for port in ports}
        for port, machine in machines.items():
            machine.wait_report(lambda report: report.exit or report.started_at)
            assert f"port {port} is in use" in (machine.report().machine_fault or "")


def _is_refused(service):
    with socket.socket() as line:
        return line.connect_ex(("127.0.0.1", service.port))


def test_a_replica_finds_a_restarted_gateway_and_outlives_its_tunnels_process(service):
    service.route(wait_s=120)
    [machine] = service.serve()
    since = machine.report().serving_at
    reply, old = service.ask("hold?until=a&first=one"), service.running
    with ThreadPoolExecutor() as threads:
        winding_down = threads.submit(old.call, old.gateway.wind_down(60))
        wait_for(lambda: _is_refused(service), "the port to be free")
        (machine.workdir / "a").touch()
        assert reply.read() == b"onerest"
    winding_down.result()
    old.__exit__()
    service.open_gateway()
    assert service.ask().status == 200
    [access] = machine.processes("workers.access")
    access.kill()
    assert service.ask().status == 200
    assert machine.report().serving_at == since
