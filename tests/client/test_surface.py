"""What the client promises with no daemon: its names, imports, records and errors."""

import inspect
import pickle
import socket
import subprocess
import sys
import threading
from datetime import UTC, datetime
from pathlib import Path

import pytest

from supervisor import client as package
from supervisor.api import bodies, job_metrics, schemas
from supervisor.client import (
    Client,
    Conflict,
    InvalidInput,
    Job,
    NewUser,
    NoReply,
    OutcomeUnknown,
    Unreachable,
    WaitTimeout,
)
from supervisor.client._staging import Staging
from supervisor.home import API_SOCKET, socket_path

MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()
VIEWED = "Attempt Checkpoint Cost Event Fleet Instance LogPart Plan Pool RankBy Startup"


def loaded_by(code, *arguments):
    script = f"import sys; before = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before)"
    command = [sys.executable, "-c", script, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_importing_it_loads_only_the_standard_library():
    loaded = loaded_by("import supervisor.client")
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"supervisor"}


def test_packing_a_job_loads_neither_the_daemon_nor_the_commands(tmp_path):
    (tmp_path / "job.yaml").write_text("{run: 'true', workdir: .}")
    code = "from supervisor.client import Client\nwith Client(home='.').prepare(sys.argv[1]): pass"
    loaded = loaded_by(code, tmp_path / "job.yaml")
    assert "supervisor.files.archive" in loaded
    daemon = "supervisor.daemon supervisor.api fastapi uvicorn redis rq obstore cryptography boto3"
    assert not loaded & {*daemon.split(), "supervisor.cli", "click", "rich"}


def test_the_public_names_are_listed_documented_and_marked_as_typed():
    assert {name for name in vars(package) if not name.startswith("_")} == set(package.__all__)
    assert Path(package.__file__).with_name("py.typed").exists()
    for kind in filter(inspect.isclass, (getattr(package, name) for name in package.__all__)):
        if kind.__module__.startswith("supervisor"):
            assert kind.__doc__, kind
        if issubclass(kind, Exception):
            assert issubclass(kind, package.SupervisorError)
            assert f"`{kind.__name__}`" in MANUAL
    for name, call in inspect.getmembers(Client, inspect.isfunction):
        if not name.startswith("_"):
            assert call.__doc__, name
            assert f"`{name}(" in MANUAL


@pytest.mark.parametrize(
    ("record", "view"),
    [
        (package.Job, bodies.Changed),
        (package.Submitted, bodies.Submitted),
        (package.Metrics, job_metrics.MetricsView),
        *((getattr(package, name), getattr(schemas, f"{name}View")) for name in VIEWED.split()),
    ],
)
def test_every_field_of_a_record_is_one_that_the_daemon_sends(record, view):
    assert set(record.__annotations__) - {"member"} <= set(view.model_fields)


def test_a_record_takes_what_a_newer_daemon_adds_and_what_an_older_one_lacks():
    attempt = {"number": 1, "end": "teleported", "started_at": "2030-01-02T03:04:05.000Z", "x": 1}
    sent = {"id": "j1", "state": "hibernating", "attempts": [attempt], "mood": {"a": [1]}}
    job = Job(sent)
    assert (job.state, job.ended, job.json["mood"]) == ("hibernating", False, {"a": [1]})
    assert job.attempts[0].started_at == datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)
    assert (job.owner, job.labels, job.checkpoint) == ("admin", {}, None)
    job.labels["mine"] = "alone"
    assert Job(sent).labels == {}
    with pytest.raises(AttributeError, match="gave no 'cost'"):
        _ = job.cost


def test_errors_and_records_cross_to_another_process():
    job = Job({"id": "j1"})
    for error in (Conflict("no", 409), OutcomeUnknown("no", "k"), WaitTimeout("no", job)):
        twin = pickle.loads(pickle.dumps(error))
        assert (type(twin), str(twin), vars(twin)) == (type(error), "no", vars(error))


def test_a_token_is_in_no_repr():
    user = NewUser({"name": "ana", "admin": False, "token": "hunter2"})
    assert "hunter2" not in repr(user) + repr(Client("http://127.0.0.1:1", user.token))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c, f: c.submit(f.with_name("missing.yaml")), "missing.yaml"),
        (lambda c, f: c.submit(f, env={"LR": 3e-4}), "LR should be text"),
        (lambda c, f: c.submit(f, at="step-1"), "give both"),
        (lambda c, f: c.submit(f, start_from=""), "is empty"),
        (lambda c, f: c.submit(f, start_from=Path("nowhere")), "nowhere is missing"),
        (lambda c, f: c.submit(f, start_from=f, at="step-1"), "is a path"),
        (lambda c, f: c.submit(f, start_from="s3://b/c", at="step-1"), "is a URL"),
        (lambda c, f: c.submit(f, start_from="job://a/checkpoint"), "name or id alone"),
        (lambda c, f: c.update("j"), "nothing to change"),
        (lambda c, f: c.update("j", f, priority=0), "make the change there"),
        (lambda c, f: c.update("j", env={"A": "b"}), "job file too"),
        (lambda c, f: c.resume("j", budget=float("nan")), "above 0"),
        (lambda c, f: c.resume("j", secrets={"A": "b"}), "job file too"),
        (lambda c, f: c.wait(Job({"id": "j"})), "not by a Job"),
        (lambda c, f: c.logs("j", tail=-1), "0 or more"),
        (lambda c, f: c.jobs(limit=0), "1 or more"),
        (lambda c, f: c.remove_user("../jobs/j"), "not a name"),
        (lambda c, f: c.request("GET", "/v1/jobs/my job"), "quoted"),
    ],
)
def test_a_bad_call_is_refused_before_a_daemon_is_needed(tmp_path, monkeypatch, call, cause):
    (tmp_path / "job.yaml").write_text("run: 'true'")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    with pytest.raises(InvalidInput, match=cause):
        call(Client(home=tmp_path), tmp_path / "job.yaml")
    assert not list((tmp_path / "scratch").iterdir())


def test_a_daemon_that_was_never_there_is_not_waited_for(tmp_path):
    with pytest.raises(Unreachable, match="supervisorctl serve"):
        Client(home=tmp_path, on_outage=pytest.fail).wait("j")


WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n[1, 234]"


@pytest.mark.parametrize("size", [0, 12, WHOLE.index(b"\r\n\r\n"), len(WHOLE) - 1, len(WHOLE)])
def test_a_reply_on_the_socket_counts_only_if_it_is_whole(tmp_path, size):
    def answer():
        with server.accept()[0] as caller:
            caller.recv(65536)
            caller.sendall(WHOLE[:size])

    with socket.create_server(
        str(socket_path(tmp_path, API_SOCKET)), family=socket.AF_UNIX
    ) as server:
        threading.Thread(target=answer, daemon=True).start()
        if size == len(WHOLE):
            assert Client(home=tmp_path).request("GET", "/v1/x") == [1, 234]
        else:
            with pytest.raises(NoReply, match="ended early"):
                Client(home=tmp_path).request("GET", "/v1/x")


def test_an_interrupt_does_not_leave_a_pull_half_in_place(tmp_path, monkeypatch):
    def interrupted(staged, final):
        monkeypatch.undo()
        staged.replace(final)
        raise KeyboardInterrupt

    with Staging(tmp_path) as staging:
        [hidden] = tmp_path.iterdir()
        for name in "abc":
            (hidden / name).touch()
        monkeypatch.setattr(Path, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            staging.commit()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]
