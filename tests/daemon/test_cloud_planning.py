"""What submit says, and what a launch asks for, when a job has a gang or a reservation."""

import json
import time
from importlib import import_module
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from providers.base import Accelerator, Needs
from supervisor.core.limits import Limits
from supervisor.core.machines.pools import scope_key
from supervisor.core.spec import Timeouts
from supervisor.daemon.errors import RequestError
from supervisor.daemon.fleet import catalog
from supervisor.daemon.fleet.bucket_access import BucketAccess
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.operations import planning
from supervisor.daemon.reconcile.kept_images import kept_image
from supervisor.daemon.reconcile.launch_requests import RequestBuilder
from supervisor.files.job import JobFile
from tests.support.clouds import aws_api, azure_http, gcp_data
from tests.support.clouds.reserving import cancel_all, reserve
from workers.storage.bucket import Bucket


@pytest.fixture(params=["aws", "gcp", "azure"])
def cloud(request, tmp_path):
    with import_module(f"tests.support.clouds.{request.param}").Harness(tmp_path) as cloud:
        yield cloud


def only(name):
    return pytest.mark.parametrize("cloud", [name], indirect=True)


def fleet_on(cloud, provider=None):
    access = BucketAccess("s3://b", worker_options={cloud.name: {}})
    clouds = Clouds({cloud.name: provider or cloud.provider()}, 0)
    return SimpleNamespace(
        builder=RequestBuilder(access, "0" * 64, "a key for tests"),
        catalog=catalog.Catalog(clouds, Bucket(str(cloud.folder / "bucket")), access, time.time),
        clock=time.time,
        clouds=clouds,
        limits=Limits(),
        pools=SimpleNamespace(pool_stats=dict),
        timing=Timeouts(),
    )


def job(nodes=1, policy=None, **resources):
    fields = {"name": "j", "run": "true", "num_nodes": nodes, "resources": resources}
    file = JobFile.model_validate(fields | {"policy": policy})
    return JobFile.model_validate(file.model_dump(mode="json"))  # as the API receives it


def test_submit_sees_a_reservation_as_it_is_now(cloud):
    fleet, file = fleet_on(cloud), job(2, reservation="ours")
    with pytest.raises(RequestError, match="no region that it may use has a reservation ours"):
        planning.plan(fleet, file)
    reserve(cloud, "ours", 1)
    with pytest.raises(RequestError, match="holds 1 there, and the job needs 2 machines"):
        planning.plan(fleet, file)

    cancel_all(cloud)
    reserve(cloud, "ours", 2)
    [choice] = planning.plan(fleet, file).choices
    assert (catalog.pool_of(choice.offer), choice.market) == (cloud.pool, "on-demand")
    assert scope_key(choice.offer, choice.market) != f"{cloud.pool.id} on-demand"
    assert (
        "reservation"
        in " ".join(map(str, planning.first_request(fleet, file, choice).items())).lower()
    )
    with pytest.raises(RequestError, match=f"holds {cloud.pool.instance_type} in"):
        planning.plan(fleet, job(reservation="ours", accelerators="H100:8"))


@only("aws")
def test_submit_warns_of_a_reservation_to_come_and_refuses_one_that_has_ended(cloud):
    fleet, file = fleet_on(cloud), job(reservation="ours")
    record = cloud.api.reserve(cloud.pool.zone, "g6.xlarge", 0, "ours", State="scheduled")
    plan = planning.plan(fleet, file)
    assert plan.warnings == ["the reservation ours starts at 2026-01-01 00:00 UTC; the job waits"]
    assert planning.first_request(fleet, file, plan.choices[0])["InstanceType"] == "g6.xlarge"
    record["State"] = "cancelled"
    with pytest.raises(RequestError, match="the reservation ours is cancelled"):
        planning.plan(fleet, file)


@only("gcp")
def test_an_adapter_that_knows_no_reservations_gives_such_a_job_nothing(cloud):
    provider = cloud.provider()
    offers = provider.offers
    provider.offers = lambda region, needs: offers(region, replace(needs, reservation=None))
    with pytest.raises(RequestError, match="reservation ours"):
        planning.plan(fleet_on(cloud, provider), job(reservation="ours"))


def test_a_reservation_cannot_be_spot():
    with pytest.raises(ValidationError, match=r"cannot go with resources\.reservation"):
        job(policy={"market": "spot"}, reservation="ours")


@only("azure")
def test_a_gang_is_warned_of_tcp_once_and_its_agents_are_told_the_network(cloud):
    def warnings_and_request(*what):
        file = job(*what, instance_type="Standard_ND96asr_v4")
        plan = planning.plan(fleet, file)
        return plan.warnings, json.dumps(planning.first_request(fleet, file, plan.choices[0]))

    fleet = fleet_on(cloud)
    [warning], request = warnings_and_request({"min": 1, "max": 2})
    assert warning.startswith("on Standard_ND96asr_v4, the nodes use TCP")
    assert "NCCL_NET" in request
    warnings, request = warnings_and_request(2, {"market": "on-demand"})
    assert (warnings, "availabilitySet" in request, "/dev/infiniband" in request) == (
        [],
        True,
        True,
    )
    warnings, request = warnings_and_request(1)
    assert (warnings, "NCCL" in request) == ([], False)


@only("aws")
def test_an_agent_is_told_which_gpus_and_how_much_disk_were_bought(cloud):
    fleet, file = fleet_on(cloud), job(accelerators="A100:8", disk_size=300)
    request = planning.first_request(fleet, file, planning.plan(fleet, file).choices[0])
    assert '"gpus":8,"accelerator":"A100","disk_gb":300' in request["UserData"]


def test_an_image_on_ecr_with_no_password_is_warned_of_on_the_other_clouds(cloud):
    def warnings(**login):
        container = {"image": "123456789012.dkr.ecr.eu-west-1.amazonaws.com/trainer", **login}
        fields = {"name": "j", "run": "true", "container": container, "secrets": ["TOKEN"]}
        plan = planning.plan(fleet, JobFile.model_validate(fields))
        return [warning for warning in plan.warnings if "cannot log in to ECR" in warning]

    fleet = fleet_on(cloud)
    assert len(warnings()) == (cloud.name != "aws")
    assert warnings(username="AWS", password_secret="TOKEN") == []


@only("aws")
def test_a_refused_job_is_not_refused_for_ever_by_a_stored_answer(cloud):
    provider, file = cloud.provider(), job(accelerators="A100:8")
    provider.offers = lambda region, needs: []
    with pytest.raises(RequestError):
        planning.plan(fleet_on(cloud, provider), file)
    assert planning.plan(fleet_on(cloud), file).choices[0].offer.disk_price > 0


def test_prices_are_stored_where_the_release_stored_them():
    query = catalog.Query("aws", "us-east-1", Needs(accelerators=(Accelerator("A100", 8),)))
    assert catalog._key(query) == "offers/3393c7c5b3a77a27c59afaa82176dbf7.json"


def publish_image(cloud):
    if cloud.name == "aws":
        cloud.api.images = dict.fromkeys(cloud.api.images, "ami-custom")
    elif cloud.name == "gcp":
        cloud.api.image_version = "v20270115"
    else:
        cloud.arm.image_versions = ["24.04.1", "24.04.10", "24.04.9"]


def withdraw_image(cloud, image):
    if cloud.name == "aws":
        cloud.api.withdrawn_images.add(image)
    elif cloud.name == "gcp":
        cloud.api.obsolete_images.add(image.rpartition("/")[2])
    else:
        cloud.arm.image_versions.remove(image.rpartition(":")[2])


def test_a_job_keeps_its_first_default_image_until_that_is_withdrawn(cloud):
    def image_of(name):
        return kept_image(bucket, cloud.provider(), name, cloud.pool)

    bucket = Bucket(str(cloud.folder / "bucket"))
    first = image_of("long")
    publish_image(cloud)
    assert image_of("new").endswith(("ami-custom", "v20270115", ":24.04.10"))
    assert image_of("long") == first
    withdraw_image(cloud, first)
    assert image_of("long") == image_of("new")

    if cloud.name == "aws":
        cloud.api.refusals["GetParameter"] = aws_api.Refusal("ThrottlingException")
    elif cloud.name == "gcp":
        cloud.api.outages["image"] = gcp_data.unavailable()
    else:
        cloud.arm.refusals["GET", "/versions"] = azure_http.Refusal(500, "Internal", "Try again.")
    assert image_of("long") is None
