"""The promises of providers/base.py, held against every adapter through its real SDK.

A cloud joins by adding tests/support/clouds/NAME.py; see base.py there.
"""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module

import pytest
from msgspec.structs import replace

from providers.base import (
    Misconfigured,
    Needs,
    NoCapacity,
    OutcomeUnknown,
    ProviderError,
    QuotaExceeded,
    Throttled,
)
from providers.registry import PROVIDERS
from tests.support.launching import (
    IDLE_SCRIPT,
    JOB,
    JOB_KEY,
    agent_script,
    dismiss,
    existing,
    launch,
    listed,
    order,
    remove,
    send,
    started,
    wait_for_report,
)
from tests.support.waiting import wait_for
from workers.storage.bucket import Bucket


def harness(name, folder, **options):
    return import_module(f"tests.support.clouds.{name}").Harness(folder, **options)


@pytest.fixture(params=PROVIDERS)
def cloud(request, tmp_path):
    with harness(request.param, tmp_path / "cloud") as cloud:
        yield cloud


@pytest.fixture
def provider(cloud):
    return cloud.provider()


def set_fault(cloud, fault):
    if fault not in cloud.faults:
        pytest.skip(f"{cloud.name} has no such fault as {fault}")
    cloud.set_fault(fault)


def needs_tokens(provider):
    if not provider.traits.has_launch_tokens:
        pytest.skip(f"a launch is never sent to {provider.name} twice")


def needs_market(cloud, market):
    if market not in cloud.markets:
        pytest.skip(f"{cloud.name} does not sell {market}")


def launch_and_start(cloud, provider, instance, **more):
    machine = launch(provider, cloud.pool, instance, **more)
    return started(provider, cloud.pool, instance) if cloud.queues else machine


def running(provider, pool):
    return {name for name, machine in listed(provider, pool).items() if machine.state == "alive"}


def wait_until_nothing_is_left(cloud, provider):
    """Does only what the controller does: deletes stopped machines, and sweeps."""

    def clean():
        for machine in provider.machines(cloud.pool.region):
            if machine.state == "stopped":
                provider.terminate(machine.pool, machine.instance)
        provider.sweep(cloud.pool.region)
        return not cloud.leftovers()

    wait_for(clean, lambda: f"these to be deleted: {cloud.leftovers()}", timeout_s=60)


def test_offers_are_priced_and_dated(cloud, provider):
    assert cloud.pool.region in provider.regions()
    offers = {offer.pool: offer for offer in provider.offers(cloud.pool.region, cloud.needs)}
    offer = offers[cloud.pool]
    if cloud.is_free:
        assert offer.spot_price == 0
    else:
        assert 0 < offer.spot_price < (offer.on_demand_price or math.inf)
    assert (offer.on_demand_price is not None) == ("on-demand" in cloud.markets)
    assert 0 < offer.priced_at <= time.time()
    assert (offer.notice_s > 0) == cloud.gives_notice
    assert {(pool.provider, pool.region) for pool in offers} == {(cloud.name, cloud.pool.region)}


def test_an_unknown_instance_type_has_no_offers(cloud, provider):
    assert provider.offers(cloud.pool.region, Needs(instance_types=("no-such-type",))) == []


def test_a_plan_is_plain_json_that_creates_nothing_and_never_holds_the_key(cloud, provider):
    request = provider.plan(order(cloud.pool, "m-1"))
    stored = json.dumps(request)
    assert cloud.leftovers() == []

    send(provider, cloud.pool, request)

    assert json.dumps(request) == stored
    assert JOB_KEY not in stored
    assert cloud.boot_script("m-1") == IDLE_SCRIPT.replace("@JOB_KEY@", JOB_KEY)


@pytest.mark.parametrize("market", ["spot", "on-demand"])
def test_a_machine_is_listed_as_launched_and_leaves_nothing(cloud, provider, market):
    needs_market(cloud, market)
    machine = launch_and_start(cloud, provider, "m-1", market=market)

    seen = listed(cloud.provider(), cloud.pool)["m-1"]
    for each in (machine, seen):
        assert (each.instance, each.job, each.pool) == ("m-1", JOB, cloud.pool)
        assert (each.market, each.state) == (market, "alive")
        assert each.launched_at == pytest.approx(time.time(), abs=300)
    assert seen.cloud_id == machine.cloud_id
    assert cloud.leftovers()

    remove(provider, cloud.pool, "m-1")
    assert not (m := listed(provider, cloud.pool).get("m-1")) or not m.evicted
    wait_until_nothing_is_left(cloud, provider)


def test_terminating_a_missing_machine_is_no_error(cloud, provider):
    assert provider.terminate(cloud.pool, "never-launched") is False


def test_a_replay_by_another_daemon_finds_the_same_machine(cloud, provider):
    needs_tokens(provider)
    stored = json.dumps(provider.plan(order(cloud.pool, "m-1")))
    first = send(provider, cloud.pool, json.loads(stored))
    resources = cloud.leftovers()
    cloud.set_capacity(cloud.pool, 1)

    again = send(cloud.provider(), cloud.pool, json.loads(stored))

    assert again.cloud_id == first.cloud_id
    assert cloud.leftovers() == resources


def test_simultaneous_replays_make_one_machine(cloud, provider):
    needs_tokens(provider)
    request = provider.plan(order(cloud.pool, "m-1"))
    with ThreadPoolExecutor(4) as threads:
        machines = list(threads.map(lambda _: send(provider, cloud.pool, request), range(4)))

    assert len({machine.cloud_id for machine in machines}) == 1
    remove(provider, cloud.pool, "m-1")
    wait_until_nothing_is_left(cloud, provider)


def test_a_lost_reply_is_never_taken_for_a_refusal(cloud, provider):
    request = provider.plan(order(cloud.pool, "m-1"))
    set_fault(cloud, "lost_reply")
    with suppress(OutcomeUnknown):
        provider.launch(cloud.pool, request, JOB_KEY)
    cloud.set_fault(None)
    resources = cloud.leftovers()

    if provider.traits.has_launch_tokens:
        send(provider, cloud.pool, request)
    assert started(provider, cloud.pool, "m-1").state == "alive"
    assert resources
    assert cloud.leftovers() == resources
    assert existing(provider, cloud.pool) == {"m-1"}


def test_an_empty_pool_refuses_spot_and_still_sells_on_demand(cloud, provider):
    if cloud.queues:
        pytest.skip(f"{cloud.name} queues the request")
    cloud.set_capacity(cloud.pool, 0)
    with pytest.raises(NoCapacity):
        launch(provider, cloud.pool, "m-1")
    wait_until_nothing_is_left(cloud, provider)

    if "on-demand" in cloud.markets:
        assert launch(provider, cloud.pool, "m-2", market="on-demand").state == "alive"


def test_a_full_pool_queues_requests_which_can_be_withdrawn_or_start_later(cloud, provider):
    if not cloud.queues:
        pytest.skip(f"{cloud.name} has no queue")
    cloud.set_capacity(cloud.pool, 0)
    for name in ("withdrawn", "patient"):
        assert launch(provider, cloud.pool, name).state == "queued"
    wait_for(lambda: listed(provider, cloud.pool)["patient"].reason, "a reason for the wait")
    waiting = listed(provider, cloud.pool)["patient"]
    assert waiting.state == "queued"

    remove(provider, cloud.pool, "withdrawn")
    room_at = time.time()
    cloud.set_capacity(cloud.pool, 2)

    machine = started(provider, cloud.pool, "patient")
    assert (machine.state, machine.cloud_id) == ("alive", waiting.cloud_id)
    assert machine.launched_at >= int(room_at)
    assert running(provider, cloud.pool) == {"patient"}
    remove(provider, cloud.pool, "patient")
    wait_until_nothing_is_left(cloud, provider)


def test_two_machines_with_one_id_are_both_listed_and_both_removed(cloud, provider):
    if provider.traits.has_launch_tokens:
        pytest.skip(f"{cloud.name} makes one machine of a repeated request")
    request = provider.plan(order(cloud.pool, "m-1"))
    made = {send(provider, cloud.pool, request).cloud_id for _ in range(2)}  # as a proxy might

    assert {machine.cloud_id for machine in provider.machines(cloud.pool.region)} == made
    wait_for(
        lambda: provider.terminate(cloud.pool, "m-1") or not cloud.leftovers(), "both to be gone"
    )
    wait_until_nothing_is_left(cloud, provider)


@pytest.mark.parametrize(
    ("fault", "error"),
    [("quota", QuotaExceeded), ("throttled", Throttled), ("forbidden", Misconfigured)],
)
def test_a_refusal_is_named_for_its_next_step(cloud, provider, fault, error):
    request = provider.plan(order(cloud.pool, "m-1"))
    set_fault(cloud, fault)
    with pytest.raises(error) as refusal:
        provider.launch(cloud.pool, request, JOB_KEY)

    assert JOB_KEY not in str(refusal.value)
    assert cloud.leftovers() == []


def test_a_launch_that_fails_after_being_accepted_does_not_look_alive(cloud, provider):
    set_fault(cloud, "failed_operation")
    with suppress(NoCapacity):
        launch(provider, cloud.pool, "m-1")

    wait_until_nothing_is_left(cloud, provider)
    assert existing(provider, cloud.pool) == set()


def test_a_listing_has_every_page(cloud, provider):
    names = {f"m-{number}" for number in range(7)}
    for name in names:
        launch(provider, cloud.pool, name)
    assert existing(cloud.provider(), cloud.pool) == names


def test_a_listing_that_loses_a_page_raises(cloud, provider):
    for number in range(7):
        launch(provider, cloud.pool, f"m-{number}")
    set_fault(cloud, "later_page_fails")
    with pytest.raises(ProviderError):
        provider.machines(cloud.pool.region)


def test_a_machine_missing_from_a_lagging_list_is_neither_doubled_nor_called_gone(cloud, provider):
    request = provider.plan(order(cloud.pool, "m-1"))
    set_fault(cloud, "lagging_list")
    first = send(provider, cloud.pool, request)
    assert provider.listing_lag_s > 0
    assert listed(provider, cloud.pool) == {}

    if provider.traits.has_launch_tokens:
        assert send(cloud.provider(), cloud.pool, request).cloud_id == first.cloud_id
    if cloud.provider().terminate(cloud.pool, "m-1"):
        assert cloud.leftovers() == []

    cloud.set_fault(None)
    remove(provider, cloud.pool, "m-1")
    wait_until_nothing_is_left(cloud, provider)


def test_a_failed_delete_is_never_reported_as_done(cloud, provider):
    launch(provider, cloud.pool, "m-1")
    set_fault(cloud, "delete_fails")
    with suppress(ProviderError):
        assert provider.terminate(cloud.pool, "m-1") is False
    assert existing(provider, cloud.pool) == {"m-1"}

    cloud.set_fault(None)
    remove(provider, cloud.pool, "m-1")
    wait_until_nothing_is_left(cloud, provider)


def test_another_deployments_machine_is_neither_seen_nor_touched(cloud, provider):
    other = cloud.provider("other")
    launch_and_start(cloud, other, "theirs")
    resources = cloud.leftovers()

    assert listed(provider, cloud.pool) == {}
    assert provider.terminate(cloud.pool, "theirs", abrupt=True) is False
    assert provider.sweep(cloud.pool.region) == []
    assert cloud.leftovers() == resources
    assert listed(other, cloud.pool)["theirs"].state == "alive"


def test_a_machine_with_a_dead_ones_address_is_not_mistaken_for_it(cloud, provider):
    old = launch_and_start(cloud, provider, "old")
    cloud.kill("old")
    new = launch_and_start(cloud, provider, "new")

    remove(provider, cloud.pool, "old")

    machines = listed(provider, cloud.pool)
    assert new.cloud_id != old.cloud_id
    assert machines["new"].state == "alive"
    assert "old" not in machines or machines["old"].evicted is not False


@pytest.mark.parametrize("launches", [3, pytest.param(100, marks=pytest.mark.system)])
def test_failed_and_evicted_launches_leave_nothing(cloud, provider, launches):
    for number in range(launches):
        name, fate = f"m-{number}", ("evicted", "refused", "failed")[number % 3]
        cloud.set_capacity(cloud.pool, 0 if fate == "refused" else 1000)
        fails = fate == "failed" and "failed_operation" in cloud.faults
        cloud.set_fault("failed_operation" if fails else None)
        with suppress(NoCapacity):
            launch(provider, cloud.pool, name)
            if cloud.queues and fate == "refused":
                remove(provider, cloud.pool, name)
            elif not fails:
                if cloud.queues:
                    started(provider, cloud.pool, name)
                cloud.kill(name)

    wait_until_nothing_is_left(cloud, provider)
    assert existing(provider, cloud.pool) == set()


@pytest.mark.parametrize("room", [4, 2])
def test_a_gang_gets_what_the_pool_has_and_can_give_it_back(cloud, provider, room):
    if not provider.traits.has_gangs:
        pytest.skip(f"{cloud.name} runs no gangs")
    cloud.set_capacity(cloud.pool, room)
    first = order(cloud.pool, "rank-0")

    def launch_member(rank):
        with suppress(NoCapacity):
            request = provider.plan(replace(first, instance=f"rank-{rank}"))
            return send(provider, cloud.pool, request)

    with ThreadPoolExecutor(4) as threads:
        members = [machine for machine in threads.map(launch_member, range(4)) if machine]

    assert len(members) == (4 if cloud.queues else room)
    wait_for(lambda: len(running(provider, cloud.pool)) == room, f"{room} to run")
    assert {machine.pool for machine in members} == {cloud.pool}
    for machine in members:
        remove(provider, cloud.pool, machine.instance)
    wait_until_nothing_is_left(cloud, provider)


def test_checks_pass_on_a_healthy_account_and_create_nothing(cloud, provider):
    checks = provider.checks()
    assert checks
    assert [check for check in checks if not check.ok] == []
    assert cloud.leftovers() == []


@pytest.mark.parametrize("name", PROVIDERS)
def test_the_real_agent_boots_hears_the_notice_and_removes_its_machine(name, tmp_path):
    bucket = Bucket(str(tmp_path / "bucket"))
    with harness(name, tmp_path / "cloud", run_guests=True) as cloud:
        provider = cloud.provider()
        for instance in ("dismissed", "evicted"):
            script = agent_script(provider, cloud.pool, instance, bucket)
            launch(provider, cloud.pool, instance, boot_script=script)
        for instance in ("dismissed", "evicted"):
            assert wait_for_report(bucket, instance, lambda r: r.ready_at, "ready").address

        dismiss(bucket, "dismissed")
        left = existing if cloud.removes_itself else running
        wait_for(lambda: left(provider, cloud.pool) == {"evicted"}, "it to remove itself")

        if cloud.notice_is_event:
            cloud.give_notice("evicted")
            [event] = wait_for(lambda: list(provider.events(cloud.pool.region)), "the event")
            machine = listed(provider, cloud.pool)["evicted"]
            assert (event.kind, event.cloud_id) == ("eviction", machine.cloud_id)
            assert 0 < event.deadline - time.time() <= 121
        elif cloud.gives_notice:
            cloud.give_notice("evicted")
            notice = wait_for_report(bucket, "evicted", lambda r: r.notice, "the notice").notice
            assert notice.kind == "eviction"
            assert notice.deadline is None or 0 < notice.deadline - notice.seen_at <= 121

        remove(provider, cloud.pool, "evicted")
        wait_until_nothing_is_left(cloud, provider)


@pytest.mark.parametrize("name", PROVIDERS)
def test_a_machine_whose_agent_never_arrives_removes_itself(name, tmp_path):
    bucket = Bucket(str(tmp_path / "bucket"))
    with harness(name, tmp_path / "cloud", run_guests=True) as cloud:
        provider = cloud.provider()
        script = agent_script(provider, cloud.pool, "m-1", bucket)
        bucket.delete(entry.key for entry in bucket.list("agents/"))
        # It may be gone before the launch has returned.
        with suppress(NoCapacity):
            launch(provider, cloud.pool, "m-1", boot_script=script)
        if cloud.removes_itself:
            wait_for(lambda: not cloud.leftovers(), "it to go with no help from the controller")
        else:
            wait_for(lambda: listed(provider, cloud.pool)["m-1"].state == "stopped", "it to stop")
            assert not listed(provider, cloud.pool)["m-1"].billed
