"""Flex-start: its prices, its queue and its bounded run."""

import time

import pytest
from pydantic import ValidationError

from providers.base import Accelerator, Needs, NoCapacity, Unsupported
from providers.gcp.settings import Settings
from providers.registry import open_provider
from tests.support.clouds import gcp_data as data
from tests.support.clouds.gcp import Harness
from tests.support.launching import JOB_KEY, launch, listed, order, remove, send

POOL, HOUR = Harness.pool, 3600


@pytest.fixture
def cloud(tmp_path):
    with Harness(tmp_path) as cloud:
        yield cloud


def configured(cloud, **settings):
    return open_provider("gcp", Settings(**cloud.config() | settings), "test")


def offer_of(provider, instance_type):
    found = provider.offers(POOL.region, Needs(instance_types=(instance_type,)))
    return next(offer for offer in found if offer.pool.zone == POOL.zone)


def flex(provider, instance="m-1", run_s=HOUR):
    return launch(provider, POOL, instance, market="flex", run_s=run_s)


def test_the_price_is_the_discounted_rate_of_each_part_that_has_one(cloud):
    provider = cloud.provider()
    a100 = offer_of(provider, "a2-highgpu-1g")
    assert a100.flex_price == pytest.approx(1.5 + 12 * 0.015 + 85 * 0.002)
    assert a100.on_demand_price == pytest.approx(3 + 12 * 0.03 + 85 * 0.004)
    assert a100.longest_run_s == 7 * 24 * HOUR

    h100, local_ssd = offer_of(provider, "a3-highgpu-1g"), 2 * 375 * 0.073 / 730
    assert h100.flex_price == pytest.approx(5 + 26 * 0.015 + 234 * 0.002 + local_ssd)
    assert h100.on_demand_price is None

    l4 = offer_of(provider, "g2-standard-4")
    assert l4.flex_price == l4.on_demand_price


def test_it_is_not_offered_without_a_gpu_or_in_a_reservation(cloud):
    provider = configured(cloud, prices={"e2-standard-2": {"flex": 1}})
    assert offer_of(provider, "e2-standard-2").flex_price is None
    cloud.api.reserve(POOL.zone, POOL.instance_type, 1, "ours")
    needs = Needs(accelerators=(Accelerator("L4", 1),), reservation="ours")
    assert [offer.flex_price for offer in provider.offers(POOL.region, needs)] == [None]


def test_a_price_of_ones_own_holds_even_with_no_catalogue(cloud):
    cloud.api.outages["skus"] = data.unavailable()
    offer = offer_of(configured(cloud, prices={"g2-standard-4": {"flex": 0.3}}), "g2-standard-4")
    assert (offer.spot_price, offer.flex_price, offer.on_demand_price) == (None, 0.3, None)


@pytest.mark.parametrize(
    "mistake",
    [{"flex_wait": "89s"}, {"flex_wait": "3h"}, {"flex_max_run": "9m"}, {"flex_max_run": "8d"}],
)
def test_a_time_that_google_would_refuse_is_named(mistake):
    with pytest.raises(ValidationError, match=f"{next(iter(mistake))}\n.*should be"):
        Settings(project="p", regions=["us-central1"], service_account=data.WORKER, **mistake)


def test_the_run_that_is_asked_for_stays_within_the_limits(cloud):
    provider = configured(cloud, flex_max_run="2d")
    for number, (wanted_s, asked_s) in enumerate([(1, 600), (4000.2, 4001), (1e7, 48 * HOUR)]):
        flex(provider, f"m-{number}", wanted_s)
        scheduling = cloud.received(f"m-{number}")["scheduling"]
        assert scheduling["maxRunDuration"] == {"seconds": str(asked_s)}


def test_a_request_waits_in_the_queue_and_its_clock_starts_when_it_runs(cloud):
    provider = cloud.provider()
    cloud.set_flex_capacity(POOL, 0)
    request = provider.plan(order(POOL, "m-1", market="flex", run_s=HOUR))
    first, again = send(provider, POOL, request), send(provider, POOL, request)
    assert (first.state, first.market, first.ends_at) == ("queued", "flex", None)
    assert again == first == listed(provider, POOL)["m-1"]
    assert cloud.api.count("wait") == 0  # which Google would hold for two minutes

    cloud.set_flex_capacity(POOL, 1)
    room_at = time.time()
    running = listed(provider, POOL)["m-1"]
    assert (running.state, running.reason) == ("alive", "")
    assert running.launched_at >= room_at - 0.001
    assert running.ends_at == pytest.approx(running.launched_at + HOUR, abs=1)


def test_the_end_of_a_run_is_no_eviction_and_leaves_nothing(cloud):
    provider = cloud.provider()
    flex(provider)
    cloud.api.pass_time(HOUR)
    ended = listed(provider, POOL)["m-1"]
    assert (ended.state, ended.evicted, cloud.leftovers()) == ("gone", False, [])


def test_a_wait_that_expires_is_a_lack_of_capacity_whatever_google_calls_it(cloud):
    provider = cloud.provider()
    cloud.set_flex_capacity(POOL, 0)
    request = provider.plan(order(POOL, "m-1", market="flex"))
    queued = send(provider, POOL, request)
    cloud.api.pass_time(2 * HOUR)
    ended = listed(provider, POOL)["m-1"]
    assert (ended.state, ended.evicted, ended.reason) == ("gone", False, "")
    assert (ended.launched_at, cloud.leftovers()) == (queued.launched_at, [])
    with pytest.raises(NoCapacity, match="queue ran out"):
        provider.launch(POOL, request, JOB_KEY)


def test_a_withdrawn_request_never_starts(cloud):
    provider = cloud.provider()
    cloud.set_flex_capacity(POOL, 0)
    flex(provider)
    remove(provider, POOL, "m-1")
    cloud.set_flex_capacity(POOL, 1)
    assert (listed(provider, POOL)["m-1"].state, cloud.leftovers()) == ("gone", [])


def test_with_no_wait_a_request_starts_at_once_or_is_refused(cloud):
    provider = configured(cloud, flex_wait="0s")
    cloud.set_flex_capacity(POOL, 1)
    assert flex(provider).state == "alive"
    with pytest.raises(NoCapacity):
        flex(provider, "m-2")


def test_a_request_that_fails_at_once_keeps_its_own_cause(cloud):
    cloud.api.faults["insert"].append(
        data.Refusal(400, "INVALID", "That provisioning model is not sold here", in_operation=True)
    )
    with pytest.raises(Unsupported):
        flex(cloud.provider())


def test_a_shortage_of_quota_only_waits_and_is_named(cloud):
    provider = cloud.provider()
    cloud.api.quotas["PREEMPTIBLE_NVIDIA_L4_GPUS"] = 0
    flex(provider)
    waiting = listed(provider, POOL)["m-1"]
    assert waiting.state == "queued"
    assert "too little PREEMPTIBLE_NVIDIA_L4_GPUS quota" in waiting.reason


def test_doctor_says_where_a_request_would_wait_for_quota(cloud):
    provider = configured(cloud, regions=["us-central1", "europe-west4"])
    check = next(check for check in provider.checks() if check.name == "gcp Flex-start")
    assert check.ok
    assert check.detail.startswith(
        "us-central1: preemptible quota for B200; europe-west4: no preemptible GPU quota"
    )
