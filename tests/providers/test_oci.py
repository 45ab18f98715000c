"""What is particular to Oracle Cloud, against a loopback server. Conformance covers the rest."""

import secrets
import subprocess
import time

import pytest

from providers.base import (
    Accelerator,
    Misconfigured,
    Needs,
    NoCapacity,
    OutcomeUnknown,
    Pool,
    QuotaExceeded,
    Throttled,
    Unsupported,
)
from providers.oci import events
from tests.support.clouds.oci import Harness
from tests.support.clouds.oci_data import REGION
from tests.support.clouds.oci_identity import Refusal, key_of, pem, write_config
from tests.support.launching import JOB_KEY, launch, listed, order, remove
from workers.clouds.base import open_cloud

PRICES = "/pls/apex/cetools/api/v1/products/"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "POLL_S", 0)
    with Harness(tmp_path) as cloud:
        yield cloud


def pool(instance_type):
    return Pool("oci", REGION, f"{REGION}-ad-1", instance_type)


def offered(cloud, **needs):
    offers = cloud.provider().offers(REGION, Needs(**needs))
    return {o.pool.instance_type: o for o in offers if o.pool.zone == cloud.pool.zone}


def refuse(cloud, method, path_end, *refusal):
    def intercept(call):
        if call.method == method and call.path.endswith(path_end):
            raise Refusal(*refusal)

    cloud.api.intercept = intercept


def failed_checks(cloud):
    return {c.name.split()[-1]: c for c in cloud.provider().checks() if not c.ok}


@pytest.mark.parametrize(
    ("gpu", "count", "shape", "spot", "on_demand"),
    [
        ("V100", 2, "VM.GPU3.2", 2.95, 5.9),
        ("A10", 1, "VM.GPU.A10.1", None, 2),
        ("H100", 8, "BM.GPU.H100.8", None, 80),
    ],
)
def test_a_gpu_is_half_price_only_where_it_is_preemptible(
    cloud, gpu, count, shape, spot, on_demand
):
    [(name, offer)] = offered(cloud, accelerators=(Accelerator(gpu, count),)).items()
    assert (name, offer.spot_price, offer.on_demand_price) == (shape, spot, on_demand)


def test_a_flexible_shape_is_sized_to_the_job_and_listed_in_the_same_pool(cloud):
    offers = offered(cloud, cpus=7, memory_gb=40)
    assert set(offers) == {"VM.Standard.E4.Flex.4-40", "VM.Standard.E5.Flex.4-40"}
    offer = offers["VM.Standard.E4.Flex.4-40"]
    assert offer.on_demand_price == pytest.approx(4 * 0.025 + 40 * 0.0015)

    launch(cloud.provider(), offer.pool, "m-1")
    assert cloud.fleet.named("m-1").details["shapeConfig"] == {"ocpus": 4, "memoryInGBs": 40}
    assert listed(cloud.provider(), offer.pool)["m-1"].pool == offer.pool
    assert offered(cloud, cpus=1000) == {}


def test_a_shape_with_no_known_price_is_offered_once_it_is_given_one(cloud):
    needs = {"accelerators": (Accelerator("X900", 8),)}
    assert offered(cloud, **needs) == {}
    cloud.settings["prices"] = {"BM.GPU.X900.8": {"on_demand": 99}}
    assert offered(cloud, **needs)["BM.GPU.X900.8"].on_demand_price == 99

    refuse(cloud, "GET", PRICES, 503, "Unavailable", "Try later")
    assert "Try later" in offered(cloud, **needs)["BM.GPU.X900.8"].price_error
    with pytest.raises(OutcomeUnknown, match="Try later"):
        offered(cloud)


@pytest.mark.parametrize(
    ("instance_type", "image"),
    [
        ("VM.GPU3.1", "oracle-linux-9.6-gen2-gpu-2026.11.20-0"),
        ("VM.Standard.E4.Flex.1-8", "canonical-ubuntu-24.04-2026.11.20-0"),
        ("VM.Standard.A1.Flex.2-8", "canonical-ubuntu-24.04-aarch64-2026.11.20-0"),
    ],
)
def test_the_default_image_is_oracles_newest_that_suits_the_shape(cloud, instance_type, image):
    assert cloud.provider().default_image(pool(instance_type)).id.endswith(f".{image}")


def test_a_gpu_with_no_default_image_needs_one_which_may_go_by_name(cloud):
    assert offered(cloud, accelerators=(Accelerator("P100", 1),))["VM.GPU2.1"].needs_image
    provider = cloud.provider()
    launch(provider, cloud.pool, "m-1", image_id="team-image")
    source = cloud.fleet.named("m-1").details["sourceDetails"]
    assert (source["imageId"].split(".")[-1], source["bootVolumeSizeInGBs"]) == ("team-image", 1500)
    with pytest.raises(Misconfigured, match="no image 'mistyped'"):
        provider.plan(order(cloud.pool, "m-2", image_id="mistyped"))


def test_boot_data_past_the_limit_is_refused_in_the_plan(cloud):
    with pytest.raises(Misconfigured, match="OCI takes 32000"):
        cloud.provider().plan(order(cloud.pool, "m-1", boot_script=secrets.token_hex(30_000)))


@pytest.mark.parametrize(
    ("refusal", "error", "scope"),
    [
        ((500, "InternalError", "Out of host capacity."), NoCapacity, None),
        ((500, "InternalError", "Internal error occurred"), OutcomeUnknown, None),
        ((400, "LimitExceeded", "Exceeded: gpu3-count"), QuotaExceeded, "family"),
        ((400, "QuotaExceeded", "Exceeded: total-storage-gb"), QuotaExceeded, "region"),
        ((400, "InvalidParameter", "Shape X cannot be preemptible"), Unsupported, None),
        ((400, "InvalidParameter", "Shape X is not valid for image Y"), Misconfigured, None),
        ((401, "NotAuthenticated", "No"), Misconfigured, None),
        ((409, "Conflict", "The token is in use"), OutcomeUnknown, None),
        ((429, "TooManyRequests", "Slow down"), Throttled, None),
    ],
)
def test_a_refusal_is_sorted_by_its_next_step(cloud, refusal, error, scope):
    provider = cloud.provider()
    request = provider.plan(order(cloud.pool, "m-1"))
    refuse(cloud, "POST", "/instances", *refusal)
    with pytest.raises(error, match=refusal[2]) as raised:
        provider.launch(cloud.pool, request, JOB_KEY)
    assert getattr(raised.value, "scope", None) == scope


def test_a_replay_finds_its_machine_after_the_token_has_lapsed(cloud):
    first = launch(cloud.provider(), cloud.pool, "m-1")
    cloud.fleet.tokens.clear()
    assert launch(cloud.provider(), cloud.pool, "m-1").cloud_id == first.cloud_id


def test_a_machine_that_never_started_says_why_and_its_volume_is_swept(cloud):
    provider = cloud.provider()
    launch(provider, cloud.pool, "well")
    cloud.api.next_faults = ["failed_operation"]
    launch(provider, cloud.pool, "stillborn")

    for _ in range(2):
        reasons = {name: m.reason for name, m in listed(provider, cloud.pool).items()}
        assert reasons == {"well": "", "stillborn": "The host failed to provision."}
    [swept] = provider.sweep(REGION)
    assert "stillborn" in swept
    assert len(cloud.fleet.volumes) == 1


def test_a_stopped_machine_still_bills_and_a_renamed_one_is_still_removed(cloud):
    provider = cloud.provider()
    launch(provider, cloud.pool, "m-1")
    instance = cloud.fleet.named("m-1")
    instance.state, instance.details["displayName"] = "STOPPED", "renamed in the console"

    machine = listed(provider, cloud.pool)["m-1"]
    assert (machine.state, machine.billed) == ("stopped", True)
    remove(provider, cloud.pool, "m-1")
    assert cloud.leftovers() == []


def heard(provider):
    return [event.cloud_id for event in provider.events(REGION)]


def test_notices_are_read_past_junk_and_a_new_leader_hears_those_that_stand(cloud):
    provider, fleet, now = cloud.provider(), cloud.fleet, time.time()
    fleet.announce("long-gone", at=now - 600)
    for junk in ("not json", "[]", f'{{"eventType": "{events.PREEMPTION}"}}'):
        fleet.publish(junk)
    fleet.announce("launched", kind="com.oraclecloud.computeapi.launchinstance.end")
    fleet.announce("first", at=now - 30, partition=0)
    fleet.announce("second")

    first, second = provider.events(REGION)
    assert (first.cloud_id, second.cloud_id) == ("first", "second")
    assert first.deadline == pytest.approx(now + 90, abs=0.01)
    assert heard(provider) == []
    assert heard(cloud.provider()) == ["first", "second"]


def test_no_notice_is_lost_to_an_expired_cursor_or_a_reader_that_fails(cloud, monkeypatch):
    monkeypatch.setattr(events, "_PAUSE_AFTER_FAILURE_S", 0)
    provider = cloud.provider()
    heard(provider)
    cloud.fleet.announce("doomed")
    cloud.api.cursors.clear()
    for _ in cloud.fleet.partitions:
        with pytest.raises(Misconfigured, match="expired"):
            heard(provider)

    assert next(provider.events(REGION)).cloud_id == "doomed"  # and the batch is left unfinished
    assert heard(provider) == ["doomed"]


def test_without_a_stream_no_notice_is_promised(cloud):
    cloud.settings["event_stream"] = None
    assert cloud.provider().event_regions() == []
    assert {offer.notice_s for offer in offered(cloud).values()} == {0}


def test_a_machine_terminates_itself_as_its_own_principal_or_says_why_not(cloud):
    provider = cloud.provider()
    launch(provider, cloud.pool, "m-1")
    instance, guest = cloud.fleet.named("m-1"), provider.guest(cloud.pool, "m-1")
    inside = open_cloud(guest.cloud, instance.serve_metadata(), guest.settings)
    assert inside.address() == instance.address

    refuse(cloud, "DELETE", instance.id, 404, "NotAuthorizedOrNotFound", "No policy")
    with pytest.raises(OSError, match="404"):
        inside.remove_machine()
    cloud.api.intercept = lambda call: None
    inside.remove_machine()
    assert (instance.terminated_by, cloud.leftovers()) == (instance.id, [])


@pytest.mark.parametrize(("gang", "opened"), [(False, []), (True, ["-s 10.64.0.0/16 -j ACCEPT"])])
def test_the_disk_is_grown_and_only_a_gang_opens_the_guests_firewall(cloud, tmp_path, gang, opened):
    root = tmp_path / "root"
    for path in ("usr/libexec/oci-growfs", "usr/sbin/iptables"):
        (root / path).parent.mkdir(parents=True)
        (root / path).write_text('#!/bin/sh\necho "${0##*/} $*"\n')
        (root / path).chmod(0o755)
    launch(cloud.provider(), cloud.pool, "m-1", gang=gang)

    prepare = cloud.fleet.named("m-1").scripts()[0]
    env = {"SPOT_ROOT": str(root), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(["bash", "-c", prepare], env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "oci-growfs -y",
        *(f"iptables -I INPUT {o}" for o in opened),
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[DEFAULT]", "pass_phrase=hush", "is not a list of [profiles]"),
        ("tenancy=", "tennancy=", "lacks tenancy"),
        ("fingerprint=", "fingerprint=00:", "has the fingerprint"),
        (".pem", ".missing", "cannot read the key_file"),
        ("region=", "security_token_file=", "is a session"),
    ],
)
def test_doctor_names_what_is_wrong_with_the_key_before_any_call(cloud, old, new, cause):
    cloud.config_file.write_text(cloud.config_file.read_text().replace(old, new))
    [check] = cloud.provider().checks()
    assert cause in check.detail
    assert ("hush" in check.detail, cloud.api.calls) == (False, [])


def test_a_key_may_have_a_pass_phrase_and_must_be_known_to_the_tenancy(cloud):
    cloud.config_file.with_suffix(".pem").write_text(pem(key_of("daemon"), "hush"))
    assert "pass_phrase" in failed_checks(cloud)["credentials"].detail
    cloud.config_file.write_text(f"{cloud.config_file.read_text()}pass_phrase=hush\n")
    assert cloud.provider().machines(REGION) == []

    cloud.config_file = write_config(cloud.folder, "stranger")
    assert "check the API key" in failed_checks(cloud)["compartment"].detail


@pytest.mark.parametrize(
    ("damage", "check", "cause"),
    [
        (lambda api: api.subnets.pop(0), "network", "0 subnets"),
        (lambda api: api.subnets[0].update(prohibitPublicIpOnVnic=True), "network", "public_ip"),
        (lambda api: api.images.clear(), "image", "no default image"),
        (lambda api: setattr(api, "free", 0), "quota", "gpu3-count 0"),
        (lambda api: api.rule.update(isEnabled=False), "notices", "without notice"),
        (lambda api: api.rule.update(actions={"actions": []}), "notices", "without notice"),
    ],
)
def test_doctor_finds_what_the_tenancy_lacks(cloud, damage, check, cause):
    damage(cloud.api)
    failed = failed_checks(cloud)
    assert list(failed) == [check]
    assert cause in failed[check].detail
