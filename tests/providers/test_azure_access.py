"""Signing in to Azure, and the permissions and template that deploy/azure ships."""

import base64
import ipaddress
import json
import ssl
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from msgspec.structs import replace

from providers.base import Misconfigured, NoCapacity
from supervisor.files.config import load_config
from tests.support.bucket_servers import azurite
from tests.support.clouds.azure import Harness
from tests.support.clouds.azure_arm import GALLERY_IMAGE, IDENTITY, NETWORKS
from tests.support.clouds.azure_fleet import GROUP, SUBSCRIPTION_ID
from tests.support.clouds.azure_http import Server
from tests.support.clouds.reserving import reserve
from tests.support.controller_machine import installed
from tests.support.launching import boot_data, launch
from tests.support.tofu import Tofu
from workers.clouds.base import open_cloud

TEMPLATE = Path(__file__).parents[2] / "deploy/azure"
ROLES = json.loads((TEMPLATE / "permissions.json").read_text())


def use_every_call(cloud):
    provider, pool = cloud.provider(), cloud.pool
    provider.offers(pool.region, cloud.needs)
    provider.checks()
    cloud.fleet.leaky_deletes = True
    for name in ("terminated", "leaving"):
        launch(provider, pool, name)
    provider.machines(pool.region)
    provider.terminate(pool, "terminated")
    told = provider.guest(pool, "leaving")
    open_cloud(told.cloud, cloud.fleet.vms["leaving"].metadata.url, told.settings).remove_machine()
    reserve(cloud, "ours", 1)
    launch(provider, pool, "reserved", market="on-demand", reservation="ours")
    infiniband = replace(pool, instance_type="Standard_ND96asr_v4")
    launch(provider, infiniband, "node", market="on-demand", gang=True)
    provider.terminate(infiniband, "node")
    provider.sweep(pool.region)

    cloud.settings = {"image": GALLERY_IMAGE}
    cloud.provider().checks()
    cloud.set_fault("failed_operation")
    with pytest.raises(NoCapacity):
        launch(cloud.provider(), pool, "failed")


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    with Harness(tmp_path_factory.mktemp("azure")) as cloud:
        use_every_call(cloud)
        return cloud.arm.uses


def test_every_call_is_allowed_by_the_shipped_permissions(uses):
    def allowed(use):
        in_group = ROLES[use.who] if use.in_group else []
        return use.action in in_group + ROLES.get(f"{use.who}_in_subscription", [])

    assert {use.who for use in uses} == {"controller", "worker"}
    assert [use for use in uses if not allowed(use)] == []


def test_the_controller_has_no_right_that_it_does_not_use(uses):
    granted = {*ROLES["controller"], *ROLES["controller_in_subscription"]}
    other_kinds_of_image = {
        "Microsoft.Compute/galleries/images/versions/read",
        "Microsoft.Compute/images/read",
    }
    assert granted - {use.action for use in uses} == other_kinds_of_image


@pytest.fixture
def https_cloud(tmp_path, monkeypatch):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=loopback")
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(address, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = tmp_path / "loopback.pem"
    pem.write_bytes(
        certificate.public_bytes(serialization.Encoding.PEM)
        + key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    cloud = Harness(tmp_path)
    cloud.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    cloud.tls.load_cert_chain(pem)
    with cloud:
        yield cloud


@pytest.fixture
def identity_service(monkeypatch):
    """Confines azure-identity to one source of tokens, and that to loopback."""
    token = {"access_token": "controller-token", "expires_on": int(time.time()) + 86400}
    service = Server(lambda _: (200, token, {}))
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
    monkeypatch.setenv("IDENTITY_ENDPOINT", service.url)
    monkeypatch.setenv("IDENTITY_HEADER", "testing")
    yield service
    service.stop()


def test_the_token_goes_to_resource_manager_and_not_to_the_price_list(
    identity_service, https_cloud
):
    provider = https_cloud.provider()
    provider.offers("eastus", https_cloud.needs)
    launch(provider, https_cloud.pool, "m-1")

    sent = {(c.path == "/prices", c.headers["Authorization"]) for c in https_cloud.arm.calls}
    assert sent == {(False, "Bearer controller-token"), (True, None)}


def test_a_failed_sign_in_asks_for_a_person(identity_service, https_cloud):
    identity_service.answer = lambda _: (400, {"statusCode": 400, "message": "No identity."}, {})
    provider = https_cloud.provider()
    with pytest.raises(Misconfigured, match="cannot sign in"):
        provider.machines("eastus")

    (check,) = provider.checks()
    assert not check.ok
    assert "az login" in check.fix
    assert https_cloud.arm.calls == []


@pytest.fixture
def tofu(tmp_path):
    return Tofu(tmp_path, "azure", "hashicorp/azurerm")


DATA = f"{GROUP}/providers/Microsoft.Storage/storageAccounts/mydata"


def plan_on_a_mock(tofu, folder, **variables):
    """The mock answers in the provider's place, so nothing signs in or calls Azure."""
    ids = {
        "resource_group": GROUP,
        "storage_account": f"{GROUP}/providers/Microsoft.Storage/storageAccounts/spot",
        "storage_container": f"{GROUP}/providers/Microsoft.Storage/storageAccounts/spot"
        "/blobServices/default/containers/spot",
        "subnet": f"{NETWORKS}/eastus/subnets/nodes",
        "network_security_group": f"{GROUP}/providers/Microsoft.Network/networkSecurityGroups/n",
        "network_interface": f"{GROUP}/providers/Microsoft.Network/networkInterfaces/n",
        "public_ip": f"{GROUP}/providers/Microsoft.Network/publicIPAddresses/n",
        "user_assigned_identity": IDENTITY,
    }
    mocks = {f"azurerm_{kind}": {"defaults": {"id": id}} for kind, id in ids.items()}
    test = {
        "mock_provider": {"azurerm": {"mock_resource": mocks}},
        "variables": {
            "subscription_id": SUBSCRIPTION_ID,
            "regions": ["eastus", "westus3"],
            "data_scopes": [DATA],
            **variables,
        },
        "run": {"plan": {"command": "plan"}},
    }
    (folder / "plan.tftest.json").write_text(json.dumps(test))
    messages = map(json.loads, tofu("test", "-verbose", "-json").splitlines())
    return next(message["test_plan"] for message in messages if "test_plan" in message)


def planned_in(plan, kind):
    return [r["change"]["after"] for r in plan["resource_changes"] if r["type"] == kind]


@pytest.mark.system
def test_the_template_is_valid_for_the_real_provider_plugin(tofu):
    tofu("fmt", "-check", "-diff")
    assert "valid" in tofu("validate")


@pytest.mark.system
def test_the_template_closes_the_network_and_prints_a_working_configuration(tofu, tmp_path):
    plan = plan_on_a_mock(tofu, tmp_path / "azure")
    planned = partial(planned_in, plan)

    assert planned("azurerm_linux_virtual_machine") == []
    groups = planned("azurerm_network_security_group")
    assert len(groups) == 2
    for group, subnet in zip(groups, planned("azurerm_subnet"), strict=True):
        rules = sorted(group["security_rule"], key=lambda rule: rule["priority"])
        assert [(rule["access"], rule["source_address_prefix"]) for rule in rules] == [
            ("Allow", *subnet["address_prefixes"]),
            ("Deny", "*"),
        ]
    roles = planned("azurerm_role_definition")
    assert [role["permissions"][0]["actions"] for role in roles] == list(ROLES.values())
    [data] = (each for each in planned("azurerm_role_assignment") if each["scope"] == DATA)
    assert data["role_definition_name"] == "Storage Blob Data Reader"

    (tmp_path / "config.yaml").write_text(plan["output_changes"]["config"]["after"])
    config = load_config(None, tmp_path)
    assert config.providers.azure.regions == ("eastus", "westus3")
    told = boot_data(config, tmp_path, Harness.pool)
    [account] = planned("azurerm_storage_account")
    assert told.bucket_url == "az://spot"
    assert told.bucket_options == {
        "account_name": account["name"],
        "region": account["location"],
        "msi_resource_id": IDENTITY,
    }


@pytest.mark.system
def test_a_controller_is_made_on_request_and_boots_into_the_printed_configuration(
    tofu, tmp_path, monkeypatch
):
    key = Ed25519PrivateKey.generate().public_key()
    keys = [key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()]
    office = ["203.0.113.0/24"]
    plan = plan_on_a_mock(
        tofu, tmp_path / "azure", controller_ssh_keys=keys, controller_ssh_from=office
    )
    planned = partial(planned_in, plan)

    [vm] = planned("azurerm_linux_virtual_machine")
    with azurite(tmp_path) as server:
        script = base64.b64decode(vm["custom_data"]).decode()
        machine, bucket = installed(tmp_path / "machine", script, server, "azure_storage")
    assert bucket == "az://controller"
    config = machine.assert_runs_with(plan["output_changes"]["config"]["after"], monkeypatch)
    client_id = plan["output_changes"]["controller_client_id"]["after"]
    assert machine.environment()["AZURE_CLIENT_ID"] == client_id

    assert vm["resource_group_name"] != config.providers.azure.resource_group
    groups = planned("azurerm_network_security_group")
    [[rule]] = (each["security_rule"] for each in groups if each["name"] == "controller")
    assert (rule["source_address_prefixes"], rule["destination_port_range"]) == (office, "22")


@pytest.mark.system
def test_a_gateway_gets_a_port_on_the_controller_and_an_address_in_its_configuration(
    tofu, tmp_path
):
    key = Ed25519PrivateKey.generate().public_key()
    plan = plan_on_a_mock(
        tofu,
        tmp_path / "azure",
        controller_ssh_keys=[key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()],
        controller_ssh_from=["203.0.113.0/24"],
        gateway=True,
    )

    [vm] = planned_in(plan, "azurerm_linux_virtual_machine")
    [address] = (each["ip_address"] for each in planned_in(plan, "azurerm_public_ip"))
    groups = planned_in(plan, "azurerm_network_security_group")
    [rules] = (each["security_rule"] for each in groups if each["name"] == "controller")
    assert {rule["destination_port_range"] for rule in rules} == {"22", "8471"}
    script = base64.b64decode(vm["custom_data"]).decode()
    assert f'\n"gateway":\n  "address": "{address}:8471"\n' in script
