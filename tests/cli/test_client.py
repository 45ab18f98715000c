"""The commands against a scripted daemon that is busy, down or cut off."""

import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

DONE = {
    "id": "j1",
    "state": "succeeded",
    "reason": "",
    "cost": 1,
    "machine_count": 0,
    "members": None,
}
RUNNING = DONE | {"state": "running", "machine_count": 1}
HANG_UP = None


def reply(body, status=200, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return status, {"content-length": len(data), **named}, data


@pytest.fixture
def scripted(offline, monkeypatch):
    """Runs a command against the given replies, and checks that it asked for exactly those."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            requests.append(self)
            if answer := replies.pop(0):
                self.send_response(answer[0])
                for name, value in answer[1].items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(answer[2])

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    def run(script, *words, **options):
        replies[:], requests[:] = script, []
        env = {"SPOT_URL": f"http://127.0.0.1:{server.server_port}/spot/", "SPOT_TOKEN": "t0k\n"}
        result = offline(*words, env=env, **options)
        assert len(requests) == len(script)
        result.requests = requests
        return result

    monkeypatch.setattr("supervisor.client._connection._RETRY_S", 0.01)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield run
        server.shutdown()


def test_a_remote_daemon_gets_the_token_under_its_prefix(scripted):
    [request] = scripted([reply([])], "instances").requests
    assert (request.path, request.headers["authorization"]) == ("/spot/v1/instances", "Bearer t0k")


@pytest.mark.parametrize("url", ["host:8470", "http://me:hunter2@host", "http://host:99999"])
def test_a_bad_url_is_refused_and_not_echoed(offline, url):
    error = offline("status", env={"SPOT_URL": url}, exits=2).stderr
    assert "SPOT_URL should look like" in error
    assert url not in error


def test_retry_after_is_honoured(scripted, monkeypatch):
    pauses = []
    monkeypatch.setattr("supervisor.client._connection.time.sleep", pauses.append)
    busy = [reply({"error": "busy"}, 429, retry_after=2), reply(b"", 503, retry_after=3)]
    scripted([*busy, reply([])], "instances")
    assert [pause for pause in pauses if pause >= 1] == [2, 3]


def test_wait_rides_out_an_outage_and_then_lets_the_machines_go(scripted):
    outage = [HANG_UP, reply({"error": "no Redis"}, 503), reply(b"<html>", 502)]
    going = reply(DONE | {"machine_count": 1})
    result = scripted([reply(RUNNING), *outage, going, reply(DONE)], "wait", "j1")
    assert result.stderr.count("Waiting for the daemon") == 1
    assert "No machine is left" in result.stderr


def test_an_outage_does_not_stretch_a_timeout(scripted):
    outage = reply({"error": "no Redis"}, 503, retry_after=600)
    assert "no Redis" in scripted([outage], "wait", "j1", "--timeout", "1m", exits=1).stderr


SUBMITTED = reply({"id": "j1", "warnings": [], "repeated": True})


@pytest.mark.parametrize("failure", [HANG_UP, reply({"error": "busy"}, 503), reply(b"", 504)])
def test_a_submit_of_unknown_outcome_is_repeated_with_the_same_key(scripted, job_file, failure):
    result = scripted([reply({}), failure, SUBMITTED], "submit", job_file())
    first, second = (json.loads(request.body) for request in result.requests[1:])
    assert (result.stdout, first) == ("j1\n", second)
    assert "already has a job" not in result.stderr
    again = scripted([reply({}), SUBMITTED], "submit", job_file())
    assert json.loads(again.requests[1].body)["key"] != first["key"]


@pytest.mark.parametrize("command", ["submit", "run"])
@pytest.mark.parametrize("last", [reply({"error": "bug"}, 500), reply(b"", 429, retry_after=9999)])
def test_a_submit_that_stays_in_doubt_names_its_key(scripted, job_file, command, last):
    result = scripted([reply({}), HANG_UP, last], command, job_file(), exits=1)
    assert "may have been recorded" in result.stderr
    assert f"--key={json.loads(result.requests[1].body)['key']}" in result.stderr


def test_a_key_is_answered_even_if_its_job_could_no_longer_be_submitted(scripted, job_file):
    late = reply({"error": "the deadline has passed"}, 400)
    result = scripted([late, SUBMITTED], "submit", job_file(workdir="."), "--key", "k")
    assert result.stdout == "j1\n"
    assert "already has a job" in result.stderr
    assert "deadline" in scripted([late], "submit", job_file(), exits=1).stderr


def test_a_cancel_that_comes_too_late_says_so(scripted):
    said = scripted([reply(RUNNING), reply(RUNNING), reply(DONE)], "cancel", "j1").stdout
    assert said.startswith("It had already ended: j1 succeeded")


def test_a_cancel_counts_the_machines_until_none_is_left(scripted):
    going, gone = (reply(DONE | {"state": "cancelled", "machine_count": n}) for n in (3, 0))
    result = scripted([reply(RUNNING), reply(RUNNING), going, going, gone], "cancel", "j1")
    assert result.stderr == "3 machines shutting down\n"
    assert result.stdout == "j1 cancelled. It cost $1.00. No machine is left.\n"


def test_wait_does_not_wait_for_a_machine_that_is_kept_for_a_look(scripted):
    kept = {"state": "failed", "machine_count": 1, "machines_kept_until": "2030-01-01T00:00:00Z"}
    said = scripted([reply(DONE | kept)], "wait", "j1", exits=1).stderr
    assert "1 machine kept, and billing" in said
    assert "`supervisorctl ssh j1`" in said


def test_a_submit_that_was_turned_away_unread_is_repeated(scripted, job_file):
    script = [reply({}), reply({"error": "slow down"}, 429), reply({"id": "j1", "warnings": ["w"]})]
    result = scripted(script, "submit", job_file())
    assert (result.stdout, result.stderr) == ("j1\n", "Warning: w\n")


def test_an_error_stays_text_and_a_stranger_s_page_is_named(scripted):
    error = scripted([reply({"error": "a\x1b[2Jb"}, 400)], "instances", exits=1).stderr
    assert error == "Error: a\\x1b[2Jb\n"
    assert "check SPOT_URL" in scripted([reply(b"<html>")], "instances", exits=1).stderr


def tar(files, links=()):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, target in dict(links).items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o4755
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


def tree(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out/sub").mkdir(parents=True)
    (tmp_path / "out/a").write_bytes(b"old")
    (tmp_path / "out/sub/mine").write_bytes(b"mine")
    return tmp_path / "out"


def test_a_pull_merges_and_leaves_out_links_that_lead_outside(scripted, folder):
    archive = tar({"a": b"new", "sub/b": b"b"}, {"latest": "sub/b", "outside": "../.."})
    result = scripted([reply(DONE), reply(archive)], "pull", "j1", folder)
    expected = {"a": b"new", "latest": b"b", "sub": False, "sub/b": b"b", "sub/mine": b"mine"}
    assert tree(folder) == expected
    assert (folder / "a").stat().st_mode & 0o7777 == 0o755
    assert "left out outside" in result.stderr


WHOLE = tar({"a": b"new", "b": bytes(2000)})


@pytest.mark.parametrize(
    "download",
    [
        pytest.param(reply(WHOLE[:1024], content_length=len(WHOLE)), id="cut between files"),
        pytest.param(reply(WHOLE[:2000], content_length=len(WHOLE)), id="cut inside a file"),
        pytest.param(
            (200, {"transfer-encoding": "chunked"}, b"400\r\n" + WHOLE[:1024] + b"\r\n"),
            id="cut between chunks",
        ),
        pytest.param(reply(b"<html>" * 200), id="not an archive"),
        pytest.param(reply(tar({"a": b"new", "../../b": b""})), id="a path outside"),
        pytest.param(reply(tar({"a": b"new", "l/b": b""}, {"l": "../.."})), id="under a link"),
        pytest.param(reply(tar({"a": b"new", "sub": b""})), id="a file over a folder"),
    ],
)
def test_a_failed_pull_changes_nothing(scripted, folder, download):
    before = tree(folder.parent)
    scripted([reply(DONE), download], "pull", "j1", folder, exits=1)
    assert tree(folder.parent) == before
