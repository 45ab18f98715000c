"""The daemon and its workers each have what they need to open the bucket."""

import json

import pytest
import yaml

from providers.base import Billing, Offer, Pool
from supervisor.daemon import deployment
from supervisor.files.config import load_config
from tests.support.clouds.azure import Harness
from tests.support.clouds.azure_arm import IDENTITY
from tests.support.launching import boot_data
from workers.storage.bucket import Bucket, BucketError

AZURE_POOL = Pool("azure", "eastus", "eastus-1", "Standard_D4s_v5")


def configured(home, **config):
    (home / "config.yaml").write_text(yaml.safe_dump(config))
    return load_config(None, home)


def access(home, **config):
    return deployment.bucket_access(configured(home, **config), home)


@pytest.mark.parametrize("spelling", ["region", "aws_region", "AWS_REGION", "default_region"])
def test_workers_learn_the_region_in_any_spelling_and_never_the_daemons_key(tmp_path, spelling):
    keys = {"aws_access_key_id": "DAEMONKEY", "aws_secret_access_key": "testing"}
    found = access(tmp_path, bucket="s3://b", bucket_options={spelling: "eu-west-1", **keys})
    assert found.for_workers("aws") == ({"region": "eu-west-1"}, {})
    assert deployment.open_bucket(found).url == "s3://b"


def test_workers_learn_a_region_that_only_the_daemons_profile_names(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    (tmp_path / "aws").write_text("[default]\nregion = eu-north-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    assert access(tmp_path, bucket="s3://b").for_workers("aws")[0] == {"region": "eu-north-1"}


def test_an_azure_worker_names_its_identity_only_to_an_azure_bucket(tmp_path):
    with Harness(tmp_path) as cloud:
        providers = {"azure": cloud.config()}
    own = configured(
        tmp_path, bucket="az://spot", bucket_options={"account_name": "a"}, providers=providers
    )
    told = boot_data(own, tmp_path, AZURE_POOL)
    assert told.bucket_options == {"account_name": "a", "msi_resource_id": IDENTITY}
    assert Bucket(told.bucket_url, told.bucket_options).url == "az://spot"

    other = configured(tmp_path, bucket="s3://b", providers=providers)
    assert boot_data(other, tmp_path, AZURE_POOL).bucket_options == {"region": "us-east-1"}


def test_the_daemon_opens_a_google_bucket_as_an_impersonated_account(tmp_path, monkeypatch):
    """obstore cannot even read the file that `gcloud ... --impersonate-service-account` writes."""
    user = {"client_id": "a", "client_secret": "b", "refresh_token": "c"}
    login = {
        "type": "impersonated_service_account",
        "service_account_impersonation_url": "https://127.0.0.1/daemon@p.iam:generateAccessToken",
        "source_credentials": {"type": "authorized_user", **user},
    }
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "training")

    found = access(tmp_path, bucket="gs://b", bucket_options={"region": "us-central1"})
    bucket = deployment.open_bucket(found)  # asks for no token yet
    signer = bucket._backend._store.credential_provider.credentials
    assert signer.service_account_email == "daemon@p.iam"


@pytest.mark.parametrize(
    ("provider", "url", "options"),
    [
        ("gcp", "gs://b", {"bearer_token": "testing"}),
        ("azure", "az://b", {"account_name": "a", "token": "testing"}),
    ],
)
def test_a_buckets_region_prices_transfers_from_other_regions(tmp_path, provider, url, options):
    found = access(tmp_path, bucket=url, bucket_options=options | {"region": "HOME1"})
    assert deployment.open_bucket(found).url == url

    def egress(region):
        pool, billing = Pool(provider, region, region, "any"), Billing(region_egress_per_gb=0.02)
        prices = {"spot_price": 1, "on_demand_price": 2, "priced_at": 0}
        return found.egress_per_gb(Offer(pool=pool, notice_s=30, billing=billing, **prices))

    assert (egress("home1"), egress("away1")) == ((0, 0), (0.02, 0.02))


@pytest.mark.parametrize("url", ["s3://training", "gs://training", "az://training"])
@pytest.mark.parametrize(
    "option", ["allow_http", "AWS_ALLOW_HTTP", "timeout", "proxy_url", "http2_only", "user_agent"]
)
def test_a_setting_of_the_http_client_is_refused_by_name(url, option):
    with pytest.raises(BucketError, match=f"remove the option {option}:"):
        Bucket(url, {option: "true"})
