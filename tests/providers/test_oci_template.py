"""deploy/oci makes what the adapter looks for, and opens no more than it needs."""

import json

import pytest

from providers.base import DEPLOYMENT_TAG
from providers.oci.events import PREEMPTION
from supervisor.files.config import load_config
from tests.support.clouds.oci import Harness
from tests.support.clouds.oci_data import COMPARTMENT, REGION
from tests.support.clouds.oci_identity import TENANCY
from tests.support.launching import boot_data
from tests.support.tofu import Tofu

pytestmark = pytest.mark.system

# A mocked provider is never configured, so it needs neither credentials nor a network.
MOCKED_PLANS = f"""
mock_provider "oci" {{
  mock_data "oci_objectstorage_namespace" {{
    defaults = {{ namespace = "ourspace" }}
  }}
}}
mock_provider "oci" {{
  alias = "home"
  mock_resource "oci_identity_compartment" {{
    defaults = {{ id = "{COMPARTMENT}" }}
  }}
}}
variables {{
  tenancy = "{TENANCY}"
  name    = "test"
  region  = "{REGION}"
}}
run "first" {{
  command = plan
}}
run "later" {{
  command = plan
  variables {{
    region       = "eu-frankfurt-1"
    first_region = false
  }}
  override_data {{
    target = data.oci_identity_compartments.earlier
    values = {{
      compartments = [{{
        id = "{COMPARTMENT}", compartment_id = "{TENANCY}", name = "spot-supervisor-test",
        state = "ACTIVE", description = "", defined_tags = {{}}, freeform_tags = {{}},
        enable_delete = false, inactive_state = "", is_accessible = true, time_created = ""
      }}]
    }}
  }}
}}
"""


@pytest.fixture(scope="module")
def tofu(tmp_path_factory):
    return Tofu(tmp_path_factory.mktemp("tofu"), "oci", "oracle/oci")


@pytest.fixture(scope="module")
def plans(tofu):
    (tofu.folder / "plans.tftest.hcl").write_text(MOCKED_PLANS)
    messages = map(json.loads, tofu("test", "-verbose", "-json").splitlines())
    return {each["@testrun"]: each["test_plan"] for each in messages if "test_plan" in each}


def planned(plan, kind):
    return [r["change"]["after"] for r in plan["resource_changes"] if r["type"] == f"oci_{kind}"]


def test_the_template_is_valid_for_the_real_provider_plugin(tofu):
    tofu("fmt", "-check", "-diff", *(path.name for path in tofu.folder.glob("*.tf")))
    assert "valid" in tofu("validate")


def test_the_printed_configuration_finds_what_the_template_makes(plans, tmp_path, monkeypatch):
    plan = plans["first"]
    for name in ("OCI_BUCKET_KEY_ID", "OCI_BUCKET_SECRET"):
        monkeypatch.setenv(name, "a-dummy-value")
    (tmp_path / "config.yaml").write_text(plan["output_changes"]["config"]["after"])
    config = load_config(None, tmp_path)

    [compartment], [subnet] = planned(plan, "identity_compartment"), planned(plan, "core_subnet")
    assert compartment["name"] == f"spot-supervisor-{config.name}"
    assert subnet["freeform_tags"] == {DEPLOYMENT_TAG: config.name}
    [stream], [rule] = planned(plan, "streaming_stream"), planned(plan, "events_rule")
    assert stream["name"] == config.providers.oci.event_stream
    assert json.loads(rule["condition"]) == {"eventType": [PREEMPTION]}
    assert rule["actions"][0]["actions"][0]["stream_id"] == stream["id"]
    told, [bucket] = (
        boot_data(config, tmp_path, Harness.pool),
        planned(plan, "objectstorage_bucket"),
    )
    assert told.bucket_url == f"s3://{bucket['name']}"
    assert told.bucket_options["endpoint"].startswith("https://ourspace.compat.objectstorage.")
    assert told.sealed_bucket_options


def test_only_other_nodes_get_in_and_a_machine_may_only_terminate(plans):
    plan = plans["first"]
    [subnet], [rules] = planned(plan, "core_subnet"), planned(plan, "core_security_list")
    assert subnet["security_list_ids"] == [rules["id"]]
    assert {(each["protocol"], each["source"]) for each in rules["ingress_security_rules"]} == {
        ("all", subnet["cidr_block"]),
        ("1", "0.0.0.0/0"),
    }
    [policy] = planned(plan, "identity_policy")
    of_machines = [each for each in policy["statements"] if "dynamic-group" in each]
    assert {each.partition(" where ")[2] for each in of_machines} == {
        "request.operation = 'TerminateInstance'"
    }
    everywhere = [each for each in policy["statements"] if COMPARTMENT not in each]
    assert {each.split()[4] for each in everywhere} == {"inspect", "read"}


def test_a_later_region_gets_only_a_network_and_a_stream_in_the_same_compartment(plans):
    made = [each for each in plans["later"]["resource_changes"] if each["mode"] == "managed"]
    assert {each["type"].split("_")[1] for each in made} == {"core", "events", "streaming"}
    assert {each["change"]["after"]["compartment_id"] for each in made} == {COMPARTMENT}
