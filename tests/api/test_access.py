"""Who may do what, on two real daemons of one deployment."""

import json
import re
from unittest.mock import MagicMock

import httpx
import pytest
from fastapi.routing import iter_route_contexts

from supervisor.api.app import create_app
from tests.support.deployment import Deployment
from tests.support.redis_server import RedisServer
from tests.support.waiting import free_port, wait_for

pytestmark = pytest.mark.system

TOKEN = "the-operators-token"
# Nothing can launch here, so jobs stay where a test has put them.
NO_ROOM = {"zone": "a", "instance_type": "small", "capacity": 0, "on_demand_capacity": 0}
OPEN = {"GET /healthz", "GET /readyz", "GET /", "GET /static/{name:path}"}
FOR_ANY_USER = {"POST /v1/plans", "PUT /v1/archives/{sha256}", "POST /v1/jobs"}
FOR_THE_OWNER = {"POST /v1/alerts/{id}/ack"}  # beside all that would change a {job}
FOR_ADMINS = {"GET /v1/users"}  # beside all else that is not a GET


class Team:
    def __init__(self, daemons, redis):
        self.daemons, self.redis, self.first = daemons, redis, daemons[0]
        self.tokens = {"admin": TOKEN}

    def add(self, name, admin=False):
        added = self.first.call("POST", "/v1/users", {"name": name, "admin": admin})
        self.tokens[name] = added["token"]

    def ask(self, who, method, path, body=None, at=1):
        headers = {"Authorization": f"Bearer {self.tokens[who]}"} if who else {}
        return self.daemons[at].remote.request(method, path, headers=headers, json=body)

    def submit(self, who, **job):
        reply = self.ask(who, "POST", "/v1/jobs", {"job": {"run": "true", **job}})
        return reply.raise_for_status().json()["id"]

    def alert(self, kind, job):
        def find():
            alerts = self.first.get("/v1/alerts")
            return next((a for a in alerts if a["kind"] == kind and job in a["jobs"]), None)

        return wait_for(find, f"the {kind} alert")["id"]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (folder / "bucket").mkdir()
    with RedisServer(folder / "redis") as redis:
        shared = {
            "bucket": str(folder / "bucket"),
            "redis": redis.url,
            "secrets_key": "the same for every daemon",
            "token": TOKEN,
            "api_requests_per_second": 0,
            "providers": {"local": {"pools": [NO_ROOM]}},
        }
        ports = [free_port(), free_port()]
        with (
            Deployment(folder / "a", listen=f"127.0.0.1:{ports[0]}", **shared) as a,
            Deployment(folder / "b", listen=f"127.0.0.1:{ports[1]}", **shared) as b,
            httpx.Client(base_url=f"http://127.0.0.1:{ports[0]}", timeout=90) as a.remote,
            httpx.Client(base_url=f"http://127.0.0.1:{ports[1]}", timeout=90) as b.remote,
        ):
            team = Team([a, b], redis)
            for name in ("owner", "other", "revoked"):
                team.add(name)
            team.add("boss", admin=True)
            assert team.ask("revoked", "GET", "/v1/me").is_success
            a.call("DELETE", "/v1/users/revoked")
            yield team


def every_route():
    """From the application itself, with those that its description leaves out."""
    daemon = MagicMock()
    daemon.context.config.api_requests_per_second = 0
    routes = iter_route_contexts(create_app(daemon, TOKEN).routes)
    return sorted(f"{method} {route.path}" for route in routes for method in route.methods)


def let_in(route):
    admins = {"boss", "admin"}
    if route in OPEN:
        return {None, "revoked", "other", "owner", *admins}
    if route in FOR_ADMINS:
        return admins
    if route in FOR_ANY_USER or route.startswith(("GET ", "HEAD ")):
        return {"other", "owner", *admins}
    return {"owner", *admins} if route in FOR_THE_OWNER or "{job}" in route else admins


def test_every_route_lets_in_those_it_should_and_nobody_else(team):
    job = team.submit("owner", policy={"budget": 1e-6})
    team.first.wait_ended(job, "failed")
    named = {"job": job, "id": team.alert("budget_exhausted", job), "name:path": "icon.svg"}
    routes = every_route()
    paths = team.first.get("/openapi.json")["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} < set(routes)

    # Removing the job comes last, since that resolves its alert.
    for route in sorted(routes, key=lambda route: route.startswith("DELETE")):
        method, path = re.sub("{(.+?)}", lambda part: named.get(part[1], "0"), route).split()
        for who in (None, "revoked", "other", "owner", "boss", "admin"):
            status = team.ask(who, method, path).status_code
            if who in let_in(route):
                assert status < 500, (route, who)
                assert status not in (401, 403), (route, who)
            else:
                assert status == (401 if who in (None, "revoked") else 403), (route, who)


def test_a_group_and_its_members_are_their_owner_s_by_id_and_by_name(team):
    group = team.submit("owner", name="grid", array=2)
    for wanted in (group, f"{group}m1", "grid"):
        refusal = team.ask("other", "POST", f"/v1/jobs/{wanted}/cancel")
        assert refusal.status_code == 403
        assert "belongs to owner" in refusal.json()["error"]
    assert team.ask("other", "GET", "/v1/jobs/grid").json()["members"] == {"pending": 2}
    assert team.ask("owner", "POST", "/v1/jobs/grid/cancel").json()["state"] == "cancelled"


def test_a_name_means_the_caller_s_own_job_but_an_admin_changes_none_by_guessing(team):
    jobs = {who: team.submit(who, name="fit") for who in ("owner", "other", "boss")}
    for who, job in jobs.items():
        for path in ("/v1/jobs/fit", "/v1/find?job=fit&latest=true"):
            assert team.ask(who, "GET", path).json()["id"] == job
        assert [row["id"] for row in team.ask(who, "GET", "/v1/cost?job=fit").json()["items"]] == [
            job
        ]
    assert team.ask("owner", "GET", "/v1/find?job=fit").json()["id"] == jobs["owner"]
    assert team.ask("boss", "GET", "/v1/find?job=fit").status_code == 409
    assert team.ask("boss", "POST", "/v1/jobs/fit/cancel").status_code == 409
    assert team.ask("owner", "POST", "/v1/jobs/fit/cancel").json()["id"] == jobs["owner"]
    assert team.ask("owner", "GET", "/v1/jobs/fit").json()["id"] == jobs["owner"]
    for who in ("other", "boss"):
        assert team.ask(who, "GET", "/v1/jobs/fit").json()["state"] == "pending"
        team.ask(who, "POST", f"/v1/jobs/{jobs[who]}/cancel").raise_for_status()


def test_a_job_stays_its_owner_s_when_an_admin_resumes_it(team):
    job = team.submit("owner")
    team.ask("boss", "POST", f"/v1/jobs/{job}/cancel").raise_for_status()
    resumed = team.ask("boss", "POST", f"/v1/jobs/{job}/resume", {"job": {"run": "false"}})
    assert resumed.json()["owner"] == "owner"
    assert team.ask("owner", "POST", f"/v1/jobs/{job}/cancel").is_success


def test_what_the_socket_submits_is_the_admin_s(team):
    job = team.first.submit(run="true")
    assert team.first.get("/v1/me") == {"name": "admin", "admin": True}
    assert team.ask("owner", "POST", f"/v1/jobs/{job}/cancel").status_code == 403
    assert team.ask("admin", "POST", f"/v1/jobs/{job}/cancel").json()["owner"] == "admin"


def test_an_alert_that_all_jobs_share_is_for_admins_to_acknowledge(team):
    job = team.submit("owner", policy={"page_after": "1s"})
    path = f"/v1/alerts/{team.alert('no_capacity', job)}/ack"
    assert team.ask("owner", "POST", path).status_code == 403
    assert team.ask("boss", "POST", path).json()["acknowledged"]["by"] == "boss"
    assert team.ask("admin", "POST", path, at=0).json()["acknowledged"]["by"] == "boss"
    assert team.ask("boss", "POST", "/v1/alerts/none/ack").status_code == 404
    team.ask("owner", "POST", f"/v1/jobs/{job}/cancel")


@pytest.mark.parametrize("name", ["", "Ada", "ada\n", "a b", "a/b", "-a", "аda", "a" * 64, "admin"])  # noqa: RUF001
def test_a_name_that_could_mislead_is_refused(team, name):
    assert team.ask("boss", "POST", "/v1/users", {"name": name}).status_code in (400, 422)


def test_the_commands_add_list_and_remove_a_user(team):
    ctl = team.first.ctl
    added = ctl("users", "add", "ada")
    assert (re.fullmatch(r"spot_[\w-]{43}\n", added.stdout) is not None, added.stderr) == (True, "")
    team.tokens["ada"] = added.stdout.strip()
    assert team.ask("ada", "GET", "/v1/me").json() == {"name": "ada", "admin": False}
    assert re.search(r"^ada +user .* admin$", ctl("users").stdout, re.MULTILINE)
    assert "already a user" in ctl("users", "add", "ada", check=False).stderr

    ctl("users", "rm", "ada")
    assert "was revoked" in team.ask("ada", "GET", "/v1/me").json()["error"]
    again = ctl("users", "add", "ada", "--admin", "--json")
    assert json.loads(again.stdout)["admin"] is True
    assert "owns that user's jobs" in again.stderr
    assert team.ask("ada", "GET", "/v1/me").status_code == 401
    assert all(team.tokens["ada"] not in daemon.log() for daemon in team.daemons)


def test_while_redis_is_down_the_daemon_s_token_and_socket_work_and_users_wait(team):
    team.redis.stop()
    try:
        assert team.ask("admin", "GET", "/v1/alerts").is_success
        assert team.first.get("/v1/me")["admin"]
        assert team.ask("owner", "GET", "/v1/me").status_code == 503
        assert team.ask("revoked", "GET", "/v1/me").status_code == 401
    finally:
        team.redis.start()
    team.redis.client.flushall()
    wait_for(lambda: team.ask("owner", "GET", "/v1/me").is_success, "the rebuild")
    assert team.ask("revoked", "GET", "/v1/me").status_code == 401
