"""What a whole daemon does with a provider that queues, has no tokens, or takes only some jobs."""

import re
import shlex

import pytest
from msgspec.structs import replace

from providers import base
from supervisor.api import views
from supervisor.core.jobs.queues import FIRST_LOOK_S
from supervisor.daemon.errors import RequestError
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.operations import planning
from supervisor.daemon.sources.listing import TWINS_LIMIT_S
from supervisor.daemon.state.records import Profile
from supervisor.files.config import UntrustedHostsSection
from supervisor.files.job import JobFile
from tests.support.stepped_daemon import NAME, Crash, SteppedDaemon
from workers.storage import protocol


def daemon_with(pools=1, room=10, access=None, settings=None, **traits):
    daemon = SteppedDaemon(pools, access, **settings or {})
    daemon.cloud.traits = base.Traits(**traits)
    daemon.cloud.room.update({pool.zone: room for pool in daemon.cloud.pools})
    return daemon


def queue_in(daemon, zone):
    launch = daemon.cloud.launch

    def queueing(pool, request, job_key):
        machine = launch(pool, request, job_key)
        if pool.zone == zone:
            machine = change(daemon, machine.instance, state="queued", reason="Priority")
        return machine

    daemon.cloud.launch = queueing


def change(daemon, name, **fields):
    daemon.cloud.vms[name] = replace(daemon.cloud.vms[name], **fields)
    return daemon.cloud.vms[name]


def plan(daemon, **job):
    return planning.plan(daemon.context, JobFile.model_validate({"run": "train", **job}))


def sent(daemon):
    return [request["instance"] for _, request in daemon.cloud.launches]


@pytest.mark.parametrize(
    ("traits", "job", "why"),
    [
        ({"has_gangs": False}, {"num_nodes": 2}, "runs no gangs"),
        ({"starts_as_command": True}, {"container": {"image": "x"}}, "runs no containers"),
        ({"is_untrusted": True}, {}, "resources.infra must name it"),
    ],
)
def test_a_provider_that_cannot_take_the_job_is_left_out_with_the_reason(traits, job, why):
    with pytest.raises(RequestError, match=f"{NAME} is left out: .*{why}"):
        plan(daemon_with(**traits), **job)


def test_an_untrusted_provider_takes_a_job_that_names_it():
    broad = UntrustedHostsSection(allow_broad_access=True)
    access = BucketAccess("s3://bucket", worker_options={NAME: {}}, untrusted_hosts=broad)
    daemon = daemon_with(access=access, is_untrusted=True)
    infras = (), ("*",), ("aws", NAME), ("*", f"{NAME}/south")
    offers = [daemon.context.catalog.offers(Profile(infra=infra)) for infra in infras]
    assert list(map(len, offers)) == [0, 0, 1, 0]


def test_a_shared_disk_can_be_the_bucket():
    daemon = daemon_with(access=BucketAccess("/shared/bucket"))
    with pytest.raises(RequestError, match="cannot reach a bucket on this disk"):
        plan(daemon)
    daemon.cloud.reaches_bucket = lambda url: url == "/shared/bucket"
    daemon.submit()
    daemon.run(10)
    assert daemon.job.instances[0].offer.download_per_gb == 0


def test_a_provider_that_runs_images_is_given_the_jobs_and_its_agent_is_told():
    daemon = daemon_with(starts_as_command=True, runs_image=True)
    orders, original = [], daemon.cloud.plan
    daemon.cloud.plan = lambda order: orders.append(order) or original(order)
    daemon.submit(container={"image": "trainer:1"})
    daemon.run(10)
    [text] = shlex.split(re.search("^boot=(.*)$", orders[-1].boot_script, re.MULTILINE)[1])
    boot = protocol.decode(text.encode(), protocol.Boot)
    assert (orders[-1].container_image, orders[-1].price) == ("trainer:1", 1)
    assert (boot.in_image, boot.shares_host, boot.notice_s) == (True, False, 120)


def test_a_listing_follows_a_request_from_its_queue_to_its_notice():
    daemon = daemon_with()
    queue_in(daemon, "zone0")
    daemon.submit()
    daemon.run(60)
    [name], writes = sent(daemon), daemon.context.records.newest(daemon.job_id).revision
    daemon.run(600, tick_s=20)
    assert daemon.context.records.newest(daemon.job_id).revision == writes

    change(daemon, name, reason="Resources")
    daemon.run(30)
    [view] = views.machine_views(daemon.job, daemon.now)
    assert (view.state, view.reason, view.cost) == ("queued", "Resources", 0)

    machine = change(daemon, name, state="alive", launched_at=daemon.now)
    daemon.run(30)
    assert daemon.job.instance(name).launched_at == machine.launched_at
    machine = change(daemon, name, dies_at=daemon.now + 100)
    daemon.run(30)
    assert f"eviction notice in {machine.pool.id}" in [e.message[:36] for e in daemon.events]


def test_a_request_that_is_dropped_or_put_back_in_the_queue_is_replaced():
    daemon = daemon_with()
    queue_in(daemon, "zone0")
    daemon.submit()
    daemon.run(300, tick_s=10)
    change(daemon, sent(daemon)[0], state="gone", ended_at=daemon.now)
    daemon.run(60)
    assert (len(sent(daemon)), daemon.job.bills) == (2, ())

    name = change(daemon, sent(daemon)[1], state="alive", launched_at=daemon.now).instance
    daemon.run(30)
    change(daemon, name, state="queued")
    daemon.run(30)
    assert (name in daemon.cloud.vms, len(sent(daemon))) == (False, 3)


def test_a_parked_request_gives_up_its_room_under_the_limits_to_another_pool():
    daemon = daemon_with(pools=2, settings={"limits": {"total": {"machines": 1}}})
    queue_in(daemon, "zone0")
    most = []
    daemon.cloud.before_reply = lambda _: most.append(len(daemon.cloud.vms))
    daemon.submit()
    daemon.run(120)
    assert [(i.offer.zone, i.state) for i in daemon.job.instances] == [("zone1", "booting")]
    assert most == [1, 1]


@pytest.mark.parametrize("mishap", [base.OutcomeUnknown("no reply"), Crash()])
def test_with_no_token_an_unknown_outcome_is_looked_up_and_never_sent_again(mishap):
    daemon = daemon_with(has_launch_tokens=False)

    def lose(_):
        raise mishap

    daemon.cloud.before_reply = lose
    daemon.submit()
    daemon.run(200)
    [instance] = daemon.job.instances
    assert (sent(daemon), instance.state) == ([instance.id], "booting")


def test_with_no_token_every_try_of_a_drought_is_stored_before_it_is_sent():
    daemon = daemon_with(room=0, has_launch_tokens=False)
    stored = []

    def look(request):
        stored.append(
            daemon.bucket.stat(f"jobs/{request['job']}/launches/{request['instance']}.json")
        )

    daemon.cloud.before_reply = look
    daemon.submit()
    daemon.run(200)
    assert len(set(sent(daemon))) == len(sent(daemon)) == len(stored) > 5
    assert all(stored)


def test_two_machines_that_stay_under_one_id_are_both_removed():
    daemon = daemon_with(has_launch_tokens=False)
    daemon.submit()
    daemon.run(10)
    [name], machines = sent(daemon), daemon.cloud.machines
    twin = replace(daemon.cloud.vms[name], cloud_id="twin", dies_at=daemon.now)
    daemon.cloud.machines = lambda region: machines(region) + [twin] * (name in daemon.cloud.vms)
    daemon.run(TWINS_LIMIT_S - 20, tick_s=10)
    assert daemon.job.instance(name).state == "booting"
    daemon.run(60)
    assert name not in daemon.cloud.vms


def test_an_id_is_billed_until_the_later_of_its_two_machines_ends():
    daemon = daemon_with(has_launch_tokens=False)
    daemon.submit()
    daemon.run(200, tick_s=10)
    [name], machines = sent(daemon), daemon.cloud.machines
    runner = replace(daemon.cloud.vms.pop(name), state="gone", ended_at=daemon.now)
    loser = replace(runner, cloud_id="twin", ended_at=daemon.now - 150)
    daemon.cloud.machines = lambda region: [*machines(region), runner, loser]
    daemon.run(20)
    assert [bill.ended_at for bill in daemon.job.bills] == [runner.ended_at]


def test_a_request_that_must_make_room_under_a_limit_first_gets_the_schedulers_look():
    daemon = daemon_with(pools=2, settings={"limits": {"total": {"machines": 1}}})
    for pool in daemon.cloud.pools:
        queue_in(daemon, pool.zone)
    daemon.submit()
    daemon.run(FIRST_LOOK_S - 5)
    [first] = sent(daemon)
    assert list(daemon.cloud.vms) == [first]
    daemon.run(20)
    assert list(daemon.cloud.vms) == sent(daemon)[1:] != []
