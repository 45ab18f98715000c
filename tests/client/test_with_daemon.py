"""The client against a real daemon, and through a proxy that loses replies."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from supervisor.client import Client, Conflict, NotFound, OutcomeUnknown, WaitTimeout
from tests.support.deployment import Deployment, local_pools
from tests.support.lossy_proxy import LossyProxy

pytestmark = pytest.mark.system

MANUAL = Path(__file__).parents[2] / "docs/python.md"
NO_MACHINE = {"infra": "local/b"}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("client"), providers=local_pools(8, 0)) as deployment:
        yield deployment


@pytest.fixture
def client(deployment):
    client = Client(home=deployment.home)
    yield client
    for job in client.jobs(state="pending"):
        client.cancel(job.id)


@pytest.fixture
def proxy(deployment, monkeypatch):
    monkeypatch.setattr("supervisor.client._connection._RETRY_S", 0.01)
    with LossyProxy(deployment.home) as proxy:
        yield proxy


@pytest.fixture
def waiting_job(tmp_path):
    """Writes the file of a job that never gets a machine."""

    def write(**job):
        path = tmp_path / "job.yaml"
        path.write_text(yaml.safe_dump({"run": "true", "resources": NO_MACHINE, **job}))
        return path

    return write


def test_the_manual_s_examples_print_what_it_says(deployment, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPOT_HOME", str(deployment.home))
    blocks = re.findall(r"^```(\w+)[^\n]*\n(.*?)^```", MANUAL.read_text(), re.M | re.S)
    [job_file] = [text for language, text in blocks if language == "yaml"]
    Path("job.yaml").write_text(job_file)
    script = "".join(text for language, text in blocks if language == "python")
    exec(script, {})
    assert capsys.readouterr() == ("".join(re.findall(r"^# (.*\n)", script, re.M)), "")
    assert Path("results/model.txt").read_text() == "3e-4\n"

    [curve] = Client().metrics("tune").curves
    assert (curve.name, curve.segments[0].points) == ("loss", [[1, 0.25]])


@pytest.mark.parametrize("array", [None, 3])
def test_a_submit_whose_replies_are_lost_makes_one_job(client, proxy, waiting_job, array):
    name, outages = f"lost {array}", []
    proxy.lose("POST", "/v1/jobs", replies=2)
    remote = Client(proxy.url, on_outage=outages.append)
    submitted = remote.submit(waiting_job(array=array, workdir="."), name=name)
    assert (proxy.lost, len(outages)) == ([201, 201], 1)
    assert (submitted.repeated, submitted.job_count) == (True, array or 1)
    assert [job.group or job.id for job in client.jobs(search=name)] == [submitted.id] * (
        array or 1
    )
    assert remote.submit(waiting_job(array=array, workdir="."), name=name).id != submitted.id


def test_a_submit_that_is_given_up_on_can_be_made_again_with_its_key(client, proxy, waiting_job):
    proxy.lose("POST", "/v1/jobs")
    with pytest.raises(OutcomeUnknown) as doubt:
        Client(proxy.url, patience_s=0).submit(waiting_job(name="in doubt"))
    again = client.submit(waiting_job(name="in doubt"), key=doubt.value.key)
    assert [job.id for job in client.jobs(search="in doubt")] == [again.id]


def test_a_resume_or_update_whose_reply_is_lost_is_carried_out_once(client, proxy, waiting_job):
    job, remote = client.submit(waiting_job()).id, Client(proxy.url)
    proxy.lose("POST", f"/v1/jobs/{job}/update")
    assert remote.update(job, waiting_job(run="false")).version == 2
    for env, version in (({"A": "b"}, 3), (None, 3)):
        client.wait(client.cancel(job).id)
        proxy.lose("POST", f"/v1/jobs/{job}/resume")
        resumed = remote.resume(job, env=env)
        assert (resumed.state, resumed.version) == ("pending", version)
    assert proxy.lost == [200] * 3
    assert [event.kind for event in client.events(job)].count("resumed") == 2


def test_a_policy_is_updated_with_python_s_own_times(client, waiting_job):
    job = client.submit(waiting_job()).id
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(days=30)
    updated = client.update(job, deadline=due, work=timedelta(hours=1), priority=0, budget=9)
    assert (updated.deadline, updated.budget) == (due, 9)
    assert updated.slack_s == pytest.approx(timedelta(days=30, hours=-1).total_seconds(), abs=1800)


def test_secrets_can_be_passed_without_the_environment(client, waiting_job):
    path = waiting_job(secrets=["NOT_EXPORTED"], resources={}, run='echo "${#NOT_EXPORTED}"')
    job = client.submit(path, secrets={"NOT_EXPORTED": "twelve chars"}).id
    assert "".join(part.text for part in client.logs(job, follow=True)) == "12\n"


def test_failures_are_typed(client, waiting_job, tmp_path):
    twins = [client.submit(waiting_job(name="twin")).id for _ in range(2)]
    with pytest.raises(Conflict, match=twins[0]):
        client.cancel("twin")
    with pytest.raises(Conflict, match="cancel it first"):
        client.remove(twins[0])
    client.cancel(twins[0])
    with pytest.raises(WaitTimeout) as timeout:
        client.wait("twin", timeout_s=0)
    assert (timeout.value.job.id, timeout.value.job.state) == (twins[1], "pending")
    with pytest.raises(NotFound, match="OUTPUT_DIR"):
        client.pull("twin", tmp_path / "out")


def test_users_are_added_listed_and_removed(client):
    added = client.add_user("ana")
    assert added.token
    assert ("ana", False) in [(user.name, user.admin) for user in client.users()]
    assert client.remove_user("ana").created_at == added.created_at
    assert "ana" not in [user.name for user in client.users()]
    assert client.me().admin
