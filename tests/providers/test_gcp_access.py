"""deploy/gcp grants what the adapter and its agents use, and no more."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

from providers.base import Accelerator, Needs, NoCapacity
from providers.gcp.settings import Settings
from providers.registry import open_provider
from supervisor.files.config import load_config
from tests.support.bucket_servers import gcs
from tests.support.clouds import gcp_api
from tests.support.clouds.gcp import Harness
from tests.support.controller_machine import installed
from tests.support.launching import boot_data, launch, order
from tests.support.tofu import Tofu
from workers.clouds.base import open_cloud

TEMPLATE = Path(__file__).parents[2] / "deploy/gcp"
ROLES = json.loads((TEMPLATE / "permissions.json").read_text())

# A mocked provider is never configured, so it needs neither credentials nor a network.
MOCKED_APPLY = """
mock_provider "google" {
  mock_resource "google_service_account" {
    defaults = { name = "projects/training/serviceAccounts/mock@training.iam.gserviceaccount.com" }
  }
  mock_data "google_compute_zones" {
    defaults = { names = ["us-central1-a"] }
  }
}
override_resource {
  target = google_service_account.worker
  values = {
    email = "worker@training.iam.gserviceaccount.com"
    name  = "projects/training/serviceAccounts/worker@training.iam.gserviceaccount.com"
  }
}
variables {
  project = "training"
  name    = "test"
  regions = ["us-central1", "europe-west4"]
  data_buckets = ["corpus"]
}
run "plain" {}
run "with_controller" {
  variables {
    controller = true
  }
}
run "with_gateway" {
  variables {
    controller = true
    gateway    = true
  }
}
"""


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """What the loopback cloud hears when everything that the adapter and a guest can do is done."""
    with Harness(tmp_path_factory.mktemp("cloud")) as cloud:
        provider, pool = cloud.provider(), cloud.pool
        pinned = Settings(**cloud.config(), image="projects/training/global/images/mine")
        open_provider("gcp", pinned, "test").checks()
        provider.checks()
        provider.offers(pool.region, Needs(accelerators=(Accelerator("T4", 1),)))
        for instance in ("terminated", "evicted", "finished"):
            launch(provider, pool, instance)
        launch(provider, pool, "queued", market="flex")
        provider.terminate(pool, "terminated")
        cloud.kill("evicted")
        settings = provider.guest(pool, "finished").settings
        open_cloud("gcp", cloud.metadata("finished").url, settings).remove_machine()
        provider.machines(pool.region)
        close = {"policy": "regions/us-central1/resourcePolicies/close"}
        cloud.api.reserve(pool.zone, pool.instance_type, 1, "ours", resourcePolicies=close)
        launch(provider, pool, "reserved", market="on-demand", reservation="ours")
        cloud.set_capacity(pool, 0)
        cloud.api.failures_leave = {"disk"}
        with suppress(NoCapacity):
            launch(provider, pool, "failed")
        provider.sweep(pool.region)
        return cloud.api.calls


def test_the_record_covers_every_call_that_the_loopback_cloud_answers(calls):
    assert {call.name for call in calls} == {name for _, _, name, _ in gcp_api.ROUTES}


@pytest.mark.parametrize("caller", ["controller", "worker"])
def test_the_roles_allow_every_call_we_make_and_nothing_else(calls, caller):
    used = {name for call in calls if call.caller == caller for name in call.permissions}
    granted = {name for role, names in ROLES.items() if role.startswith(caller) for name in names}
    assert used == granted


@pytest.fixture(scope="module")
def tofu(tmp_path_factory):
    return Tofu(tmp_path_factory.mktemp("tofu"), "gcp", "hashicorp/google")


@pytest.fixture(scope="module")
def states(tofu):
    """The template's resources and outputs: at first, with a controller, and with a gateway."""
    mock = tofu.folder / "tests/mock.tftest.hcl"
    mock.parent.mkdir()
    mock.write_text(MOCKED_APPLY)
    lines = tofu("test", "-json", "-verbose").splitlines()
    messages = [json.loads(line) for line in lines if line.startswith("{")]
    return [m["test_state"]["values"] for m in messages if "test_state" in m]


@pytest.fixture
def applied(states):
    return states[0]


def resources(applied, kind):
    return [r["values"] for r in applied["root_module"]["resources"] if r["type"].endswith(kind)]


@pytest.mark.system
def test_the_template_is_valid(tofu):
    tofu("fmt", "-check", "-diff")
    tofu("validate")


@pytest.mark.system
def test_the_templates_configuration_launches_into_what_it_made(applied, tmp_path):
    (tmp_path / "config.yaml").write_text(applied["outputs"]["config"]["value"])
    config = load_config(None, tmp_path)
    _, bucket = resources(applied, "google_storage_bucket")
    assert boot_data(config, tmp_path, Harness.pool).bucket_url == f"gs://{bucket['name']}"
    assert config.bucket_options == {"region": bucket["location"].lower()}

    with Harness(tmp_path / "cloud") as cloud:
        loopback = {"endpoint_url": cloud.config()["endpoint_url"]}
        settings = Settings(**config.providers.gcp.model_dump() | loopback)
        provider = open_provider("gcp", settings, config.name)
        machine = provider.plan(order(Harness.pool, "m-1"))["instanceResource"]

    made = resources(applied, "google_compute_subnetwork")
    paths = {f"regions/{subnet['region']}/subnetworks/{subnet['name']}" for subnet in made}
    assert machine["networkInterfaces"][0]["subnetwork"] in paths
    assert len({subnet["ip_cidr_range"] for subnet in made}) == 2
    [rule] = resources(applied, "google_compute_firewall")
    worker = [machine["serviceAccounts"][0]["email"]]
    assert rule["source_service_accounts"] == rule["target_service_accounts"] == worker
    assert not rule["source_ranges"]


@pytest.mark.system
def test_each_role_is_bound_and_changes_only_what_bears_our_prefix(applied, calls):
    bindings = resources(applied, "_iam_member")
    for role in resources(applied, "google_project_iam_custom_role"):
        own = [binding for binding in bindings if binding["role"].endswith(role["role_id"])]
        assert own
        for binding in own:
            assert ("worker@" in binding["member"]) == ("_worker_" in role["role_id"])
        if role["role_id"].endswith("_machines"):
            [binding] = own
            expression = binding["condition"][0]["expression"]
            targets = [c.target for c in calls if c.permissions & set(role["permissions"])]
            prefixes = {"-".join(target.split("-")[:2]) for target in targets}
            assert [expression.count(f"startsWith('{prefix}-')") for prefix in prefixes] == [2]


@pytest.mark.system
def test_the_machines_alone_may_read_a_data_bucket_and_do_no_more(applied):
    [grant] = (each for each in resources(applied, "_iam_member") if each.get("bucket") == "corpus")
    assert grant["role"] == "roles/storage.objectViewer"
    assert grant["member"].startswith("serviceAccount:worker@")


@pytest.mark.system
def test_a_controller_is_made_on_request_and_boots_into_the_printed_configuration(
    states, tmp_path, monkeypatch
):
    plain, made, _ = states
    assert resources(plain, "google_compute_instance") == []
    [instance] = resources(made, "google_compute_instance")
    with gcs(tmp_path) as server:
        script = instance["metadata_startup_script"]
        machine, bucket = installed(tmp_path / "machine", script, server, "google")
    assert script.startswith("#!/bin/bash")
    assert bucket == made["outputs"]["controller_bucket"]["value"]
    assert bucket == plain["outputs"]["controller_bucket"]["value"]
    machine.assert_runs_with(made["outputs"]["config"]["value"], monkeypatch)

    [controller] = (account["email"] for account in instance["service_account"])
    [policy] = resources(made, "google_storage_bucket_iam_policy")
    members = [m for each in json.loads(policy["policy_data"])["bindings"] for m in each["members"]]
    assert members == ["projectOwner:training", f"serviceAccount:{controller}"]
    rules = resources(made, "google_compute_firewall")
    [rule] = (each for each in rules if controller in each["target_service_accounts"])
    assert rule["source_ranges"] == ["35.235.240.0/20"]
    assert rule["allow"] == [{"protocol": "tcp", "ports": ["22"]}]


@pytest.mark.system
def test_a_gateway_gets_a_port_on_the_controller_and_an_address_in_its_configuration(states):
    [instance] = resources(states[2], "google_compute_instance")
    [address] = (each["address"] for each in resources(states[2], "google_compute_address"))
    rules = resources(states[2], "google_compute_firewall")
    [rule] = (each for each in rules if each["source_ranges"] == ["0.0.0.0/0"])

    assert rule["target_service_accounts"] == [instance["service_account"][0]["email"]]
    assert rule["allow"] == [{"protocol": "tcp", "ports": ["8471"]}]
    assert f'\n"gateway":\n  "address": "{address}:8471"\n' in instance["metadata_startup_script"]
