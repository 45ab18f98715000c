"""What is particular to Vast.ai, against a loopback server. Conformance covers the rest."""

import secrets
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from providers.base import (
    Accelerator,
    Misconfigured,
    Needs,
    NoCapacity,
    OutcomeUnknown,
    PriceTooLow,
    Throttled,
)
from providers.vast import boot_text
from providers.vast.pacing import Pace
from providers.vast.provider import Adapter
from providers.vast.settings import Settings
from tests.support.clouds.vast import Harness
from tests.support.clouds.vast_api import API_KEY, host
from tests.support.launching import JOB_KEY, launch, listed, order


@pytest.fixture
def cloud(tmp_path):
    with Harness(tmp_path) as cloud:
        yield cloud


def adapter(cloud, **settings):
    return Adapter(Settings(**cloud.config() | settings), "test")


def hosts_offered(cloud, hosts, needs=None, **settings):
    cloud.api.hosts = {each["machine_id"]: each for each in hosts}
    offers = adapter(cloud, **settings).offers("global", needs or Needs())
    return sorted(int(offer.pool.zone.removeprefix("host-")) for offer in offers)


def test_an_offer_holds_the_bid_the_disk_and_both_directions_of_traffic(cloud):
    offer = adapter(cloud, bid_margin=0.25).offers("global", Needs(disk_gb=200))[0]

    assert (offer.pool, offer.disk_price) == (cloud.pool, 0)
    assert (offer.spot_price, offer.on_demand_price) == pytest.approx((0.25 + 0.04, 0.4 + 0.04))
    assert (offer.billing.egress_per_gb, offer.billing.ingress_per_gb) == (0.004, 0.003)


@pytest.mark.parametrize(
    ("flaw", "settings"),
    [
        ({"reliability": 0.9}, {}),
        ({"verified": False}, {}),
        ({"duration": 3600}, {}),
        ({"cuda_max_good": 12.2}, {}),
        ({"inet_up": 20}, {}),
        ({"inet_down_cost": 0.5}, {}),
        ({"disk_space": 20}, {}),
        ({"rented": True}, {}),
        ({"storage_cost": None}, {}),
        ({"datacenter": False}, {"datacenter_only": True}),
        ({"geolocation": "DE"}, {"countries": ["US"]}),
        ({}, {"excluded_hosts": [2]}),
        ({"min_bid": 0.19, "storage_cost": 9}, {"hosts_offered": 1}),
    ],
)
def test_a_host_that_fails_a_filter_is_not_offered(cloud, flaw, settings):
    assert hosts_offered(cloud, [host(1, datacenter=True), host(2, **flaw)], **settings) == [1]


def test_gpus_go_by_the_names_that_other_clouds_use(cloud):
    cards = [
        ("A100", "A100 PCIE", 40960),
        ("A100-80GB", "A100 SXM4", 81920),
        ("h100", "H100 SXM", 81559),
        ("T4", "Tesla T4", 15360),
        ("V100-32GB", "Tesla V100", 32768),
        ("L40", "L40", 46068),
        ("L40S", "L40S", 46068),
        ("RTX3090", "RTX 3090", 24576),
        ("RTX3090Ti", "RTX 3090 Ti", 24564),
        ("RTXA6000", "RTX A6000", 49140),
        ("RTX6000Ada", "RTX 6000Ada", 49140),
        ("RTXPRO6000", "RTX PRO 6000 WS", 97887),
    ]
    hosts = [host(n, gpu_name=name, gpu_ram=mb) for n, (_, name, mb) in enumerate(cards)]
    for number, (name, _, _) in enumerate(cards):
        assert hosts_offered(cloud, hosts, Needs(accelerators=(Accelerator(name, 1),))) == [number]
    assert hosts_offered(cloud, hosts, Needs(instance_types=("1x-A100-80GB",))) == [1]


def test_the_bid_and_the_disk_come_to_the_price_that_the_job_was_quoted(cloud):
    launch(cloud.provider(), cloud.pool, "m-1", price=0.23, container_image="mine:1", disk_gb=100)

    sent = cloud.rental("m-1")["request"]
    assert (sent["price"], sent["image"], sent["disk"]) == (0.21, "mine:1", 100)
    assert sent["cancel_unavail"] is True


@pytest.mark.parametrize(("market", "quoted"), [("spot", 0.23), ("on-demand", 0.41)])
@pytest.mark.parametrize("raised", [{"min_bid": 0.23, "dph_base": 0.41}, {"storage_cost": 1}])
def test_a_host_that_has_raised_its_price_is_not_rented(cloud, market, quoted, raised):
    cloud.api.hosts[1].update(raised)
    with pytest.raises(PriceTooLow, match="up from"):
        launch(cloud.provider(), cloud.pool, "m-1", market=market, price=quoted)
    assert cloud.api.made == []


def test_the_machine_of_a_lost_bid_is_destroyed_before_the_refusal(cloud):
    cloud.set_fault("failed_operation")
    with pytest.raises(NoCapacity):
        launch(cloud.provider(), cloud.pool, "m-1")
    assert (len(cloud.api.made), cloud.leftovers()) == (1, [])


def test_a_lost_bid_whose_machine_stays_is_no_refusal(cloud):
    cloud.api.next_faults = ["failed_operation"]
    cloud.set_fault("delete_fails")
    with pytest.raises(OutcomeUnknown):
        launch(cloud.provider(), cloud.pool, "m-1")
    assert listed(cloud.provider(), cloud.pool)["m-1"].state == "stopped"


def test_a_search_that_fails_leaves_no_doubt_about_the_launch(cloud):
    cloud.set_fault("search_fails")
    with pytest.raises(Throttled, match="cannot search"):
        launch(cloud.provider(), cloud.pool, "m-1")


def test_the_daily_quota_of_searches_is_waited_out_until_midnight(cloud):
    cloud.set_fault("search_quota")
    with pytest.raises(Throttled) as refusal:
        launch(cloud.provider(), cloud.pool, "m-1")
    seconds_past_midnight = (time.time() + refusal.value.retry_after_s + 60) % 86400
    assert seconds_past_midnight == pytest.approx(60, abs=30)


def test_an_empty_list_of_the_retired_kind_is_not_believed(cloud):
    cloud.set_fault("retired_list")
    with pytest.raises(OutcomeUnknown, match="not as expected"):
        cloud.provider().machines("global")


@pytest.mark.parametrize(
    ("row", "state", "reason"),
    [
        ({"actual_status": None}, "alive", ""),
        ({"actual_status": "loading", "status_msg": "Pulling fs layer"}, "alive", ""),
        ({"actual_status": "rebooting"}, "alive", ""),
        ({"actual_status": "exited"}, "stopped", "exited"),
        ({"actual_status": "unknown"}, "stopped", "lost touch"),
        ({"actual_status": "offline"}, "stopped", "offline"),
        (
            {"actual_status": "loading", "status_msg": "Error response from daemon: no such image"},
            "stopped",
            "no such image",
        ),
    ],
)
def test_a_status_says_whether_the_machine_will_run_the_job(cloud, row, state, reason):
    launch(cloud.provider(), cloud.pool, "m-1")
    cloud.rental("m-1").update(row)

    machine = listed(cloud.provider(), cloud.pool)["m-1"]
    assert (machine.state, bool(machine.evicted)) == (state, False)
    assert reason in machine.reason


def test_being_outbid_is_an_eviction_and_the_end_of_a_rental_is_a_notice(cloud):
    provider = cloud.provider()
    for instance in ("outbid", "expiring", "well"):
        launch(provider, cloud.pool, instance)
    cloud.kill("outbid")
    end = cloud.rental("expiring")["end_date"] = time.time() + 300

    outbid, expiring, well = listed(provider, cloud.pool).values()
    assert (outbid.state, outbid.evicted, outbid.billed) == ("stopped", True, False)
    assert (expiring.dies_at, well.dies_at) == (end, None)


def test_duplicates_are_all_destroyed_and_a_deployment_with_a_longer_name_is_left(cloud):
    launch(cloud.provider("test-2"), cloud.pool, "other")
    launch(cloud.provider(), cloud.pool, "m-1")
    cloud.api.duplicate(cloud.rental("m-1"))
    assert [machine.instance for machine in cloud.provider().machines("global")] == ["m-1"] * 2

    assert cloud.provider().terminate(cloud.pool, "m-1")
    assert list(cloud.api.rentals.values()) == [cloud.rental("other")]


@pytest.mark.system
def test_calls_from_many_threads_are_spaced_as_the_limits_ask(cloud):
    provider, names = adapter(cloud, call_spacing=0.05), [f"m-{n}" for n in range(12)]
    began = time.monotonic()
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda name: launch(provider, cloud.pool, name), names))

    # Only lower bounds, which no load can break.
    assert cloud.api.calls["search"][10] - began >= 60 * 0.05
    assert all(at - began >= n * 4.5 * 0.05 for n, at in enumerate(cloud.api.calls["rent"]))


def test_a_turn_that_is_far_off_is_refused_at_once():
    pace = Pace("searches", 2, 60)
    pace.wait()
    pace.wait()
    with pytest.raises(Throttled) as refusal:
        pace.wait()
    assert 30 < refusal.value.retry_after_s <= 63


def test_a_long_script_arrives_whole_and_leaves_no_variable_behind(tmp_path):
    text = f"é'\"$x {secrets.token_hex(9000)}"
    script = f"cat <<'END'\n{text}\nEND\nenv | grep -c SPOT_BOOT"
    env = boot_text.variables(script) | {"PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path)}

    done = subprocess.run(["/bin/sh", "-c", boot_text.LOADER], env=env, capture_output=True)
    assert done.stdout.decode() == f"{text}\n0\n"


def test_a_script_past_the_limit_is_refused_before_any_call(cloud):
    provider = cloud.provider()
    request = provider.plan(order(cloud.pool, "m-1", boot_script=secrets.token_hex(30_000)))
    with pytest.raises(Misconfigured, match="allows 32,768"):
        provider.launch(cloud.pool, request, JOB_KEY)
    assert not cloud.api.calls


def test_doctor_names_a_wrong_key_without_showing_it(cloud):
    checks = adapter(cloud, api_key="a-mistyped-key").checks()

    assert [check.ok for check in checks] == [False] * 3
    assert all("api_key" in c.detail and "mistyped" not in c.detail for c in checks)


def test_doctor_says_when_the_filters_leave_nothing(cloud):
    [failed] = [check for check in adapter(cloud, min_reliability=1).checks() if not check.ok]
    assert "loosen the filters" in failed.fix


def test_the_key_never_travels_in_the_clear():
    with pytest.raises(ValidationError, match="https"):
        Settings(api_key=API_KEY, endpoint_url="http://example.com/api")
