"""deploy/aws/template.yaml is valid, allows every call that we make, and little else.

The policies are judged by a small evaluator of our own, not by IAM.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from providers.base import DEPLOYMENT_TAG, Needs, Pool
from supervisor.daemon.fleet.session_policy import session_policy
from supervisor.files.config import load_config
from tests.support.clouds.aws import WORKER_ACCESS_KEY, Harness
from tests.support.clouds.aws_api import ACCOUNT
from tests.support.clouds.aws_stack import (
    BUCKET,
    TEMPLATE,
    VALUES,
    WORKER_ROLE,
    allowed,
    listed,
    s3_need,
)
from tests.support.launching import JOB, agent_script, boot_data, launch, remove, wait_for_report
from workers.storage import protocol


class Loader(yaml.SafeLoader):
    """Resolves references as a stack for the deployment `test` would."""

    def intrinsic(self, name, node):
        if not isinstance(node, yaml.ScalarNode):
            return name
        if name == "Sub":
            return re.sub(r"\$\{(.+?)\}", lambda ref: VALUES.get(ref[1], ref[1]), node.value)
        return VALUES.get(node.value, node.value)


Loader.add_multi_constructor("!", Loader.intrinsic)
STACK = yaml.load(TEMPLATE.read_text(), Loader)
RESOURCES = STACK["Resources"]
CONTROLLER = RESOURCES["ControllerPolicy"]["Properties"]["PolicyDocument"]["Statement"]
WORKER = RESOURCES["WorkerRole"]["Properties"]["Policies"][0]["PolicyDocument"]["Statement"]
HOST_ROLE = RESOURCES["UntrustedHostRole"]["Properties"]
KEY = f"arn:aws:kms:us-east-1:{ACCOUNT}:key/default-for-ebs"


def launch_needs(call, api):
    request, ec2 = call.arguments, f"arn:aws:ec2:{call.region}:{ACCOUNT}"
    tags = {each["ResourceType"]: each["Tags"] for each in request["TagSpecifications"]}
    for kind in ("instance", "volume", "network-interface"):
        context = {f"aws:RequestTag/{tag['Key']}": tag["Value"] for tag in tags.get(kind, [])}
        yield "ec2:RunInstances", f"{ec2}:{kind}/*", context
    for kind in tags:
        yield "ec2:CreateTags", f"{ec2}:{kind}/*", {"ec2:CreateAction": "RunInstances"}
    yield "ec2:RunInstances", f"arn:aws:ec2:{call.region}::image/{request['ImageId']}", {}
    if group := request.get("Placement", {}).get("GroupName"):
        yield "ec2:RunInstances", f"{ec2}:placement-group/{group}", {}
    if "CapacityReservationSpecification" in request:
        yield "ec2:RunInstances", f"{ec2}:capacity-reservation/cr-1", {}
    (interface,) = request["NetworkInterfaces"]
    used = [
        f"subnet/{interface['SubnetId']}",
        *(f"security-group/{g}" for g in interface["Groups"]),
    ]
    for name in used:
        owner = api.stack if re.search("subnet-stack|sg-nodes", name) else None
        yield "ec2:RunInstances", f"{ec2}:{name}", {f"aws:ResourceTag/{DEPLOYMENT_TAG}": owner}
    if any(disk["Ebs"].get("Encrypted") for disk in request["BlockDeviceMappings"]):
        by_ec2 = {"kms:ViaService": f"ec2.{call.region}.amazonaws.com"}
        uses = ("Decrypt", "DescribeKey", "GenerateDataKeyWithoutPlaintext")
        for use in (*uses, "ReEncryptFrom", "ReEncryptTo"):
            yield f"kms:{use}", KEY, by_ec2
        yield "kms:CreateGrant", KEY, by_ec2 | {"kms:GrantIsForAWSResource": "true"}
    profile = RESOURCES["WorkerProfile"]["Properties"]["InstanceProfileName"]
    role = WORKER_ROLE if request["IamInstanceProfile"] == {"Name": profile} else "another role"
    yield "iam:PassRole", role, {"iam:PassedToService": "ec2.amazonaws.com"}
    if "InstanceMarketOptions" in request:
        yield "ec2:RunInstances", f"{ec2}:spot-instances-request/*", {}
        role = f"arn:aws:iam::{ACCOUNT}:role/aws-service-role/spot.amazonaws.com/Spot"
        yield "iam:CreateServiceLinkedRole", role, {"iam:AWSServiceName": "spot.amazonaws.com"}


def call_needs(call, api):
    """The (action, resource, context) triples that IAM weighs for a recorded call."""
    action, arguments = f"{call.service}:{call.action}", call.arguments
    if call.action == "RunInstances":
        yield from launch_needs(call, api)
    elif call.action == "TerminateInstances":
        for each in api.instances:
            if each.id in arguments["InstanceIds"]:
                context = {f"aws:ResourceTag/{key}": value for key, value in each.tags.items()}
                yield action, f"arn:aws:ec2:{call.region}:{ACCOUNT}:instance/{each.id}", context
    elif call.action in ("CreatePlacementGroup", "DeletePlacementGroup"):
        group = f"arn:aws:ec2:{call.region}:{ACCOUNT}:placement-group/{arguments['GroupName']}"
        yield action, group, {}
        if "TagSpecifications" in arguments:
            yield "ec2:CreateTags", group, {"ec2:CreateAction": call.action}
    elif call.service == "ssm":
        yield action, f"arn:aws:ssm:{call.region}::parameter{arguments['Name']}", {}
    elif call.service == "sqs":
        name = arguments.get("QueueName") or arguments["QueueUrl"].rpartition("/")[2]
        yield action, f"arn:aws:sqs:{call.region}:{ACCOUNT}:{name}", {}
    elif action != "sts:GetCallerIdentity":  # which everyone may call
        yield action, "*", {}


def test_the_controller_policy_allows_every_call_we_make_and_names_no_other(tmp_path):
    with Harness(tmp_path) as cloud:
        cloud.api.stack = "test"
        queue = RESOURCES["EventQueue"]["Properties"]["QueueName"]
        assert cloud.config()["event_queue"] == queue
        provider, pool = cloud.provider(), cloud.pool
        assert all(check.ok for check in provider.checks())
        provider.offers(pool.region, Needs())
        for market in ("spot", "on-demand"):
            cloud.send_event(launch(provider, pool, market, market=market, gang=True).cloud_id)
            assert list(provider.events(pool.region))
            remove(provider, pool, market)
        cloud.api.reserve(pool.zone, pool.instance_type, 1, "ours")
        launch(provider, pool, "reserved", market="on-demand", reservation="ours")
        provider.sweep(pool.region)
        needs = [need for call in cloud.api.calls for need in call_needs(call, cloud.api)]
    needs.append(("sts:AssumeRole", f"arn:aws:iam::{ACCOUNT}:role/{HOST_ROLE['RoleName']}", {}))

    assert [need for need in needs if not allowed(CONTROLLER, *need)] == []
    granted = {action for statement in CONTROLLER for action in listed(statement["Action"])}
    assert {action for action in granted if not action.startswith("s3:")} == {n[0] for n in needs}


@pytest.mark.system
def test_the_worker_policy_allows_all_that_a_real_agent_does_with_its_machines_identity(tmp_path):
    from tests.support.clouds.aws_s3 import LoopbackS3  # moto takes seconds to import

    run = """
        mkdir "$CHECKPOINT_DIR/step-1" && cd "$CHECKPOINT_DIR/step-1"
        echo weights > model && touch _SUCCESS && echo result > "$OUTPUT_DIR/result" && echo done
    """
    with Harness(tmp_path, run_guests=True) as cloud, LoopbackS3() as s3:
        provider, bucket = cloud.provider(), s3.bucket()
        script = agent_script(provider, cloud.pool, "m-1", bucket, run, bucket_options=s3.options)
        launch(provider, cloud.pool, "m-1", boot_script=script)
        attempt = protocol.Assignment(number=1, members=("m-1",), addresses=("127.0.0.1",))
        control = protocol.Control(revision=1, attempt=attempt)
        bucket.put(protocol.control_key(JOB), protocol.encode(control))
        report = wait_for_report(bucket, "m-1", lambda report: report.exit, "its end")

    assert (report.exit.kind, report.commit.name) == ("succeeded", "step-1")
    by_worker = {s3_need(call) for call in s3.calls if call.access_key == WORKER_ACCESS_KEY}
    by_controller = {s3_need(call) for call in s3.calls if call.access_key != WORKER_ACCESS_KEY}
    assert {action for action, _ in by_worker} >= {"s3:GetObject", "s3:ListBucket", "s3:PutObject"}
    assert [need for need in by_worker if not allowed(WORKER, *need)] == []
    assert [need for need in by_controller if not allowed(CONTROLLER, *need)] == []


def test_the_printed_configuration_loads_and_tells_workers_where_the_bucket_is(tmp_path):
    (tmp_path / "config.yaml").write_text(STACK["Outputs"]["Configuration"]["Value"])
    config = load_config(None, tmp_path)
    assert config.providers.aws.event_queue == RESOURCES["EventQueue"]["Properties"]["QueueName"]

    told = boot_data(config, tmp_path, Pool("aws", "eu-west-1", "eu-west-1a", "m6i.large"))
    assert (told.bucket_url, told.bucket_options) == ("s3://the-bucket", {"region": "eu-west-1"})
    assert told.sealed_bucket_options is None


@pytest.mark.system
def test_the_policies_allow_all_that_a_real_daemon_and_its_agents_do_for_a_job(tmp_path):
    from tests.support.clouds.on_aws import on_aws  # moto takes seconds to import

    with on_aws(tmp_path, stack="test") as (deployment, cloud, s3):
        job = deployment.submit_counter(resources={"accelerators": "A100:8"})
        deployment.wait_checkpoint(job)
        cloud.send_event(cloud.instance(f"{job}-1").id)
        cloud.give_notice(f"{job}-1")
        deployment.wait_running(job, attempt=2)
        cloud.kill(f"{job}-1")
        deployment.finish()
        deployment.wait_ended(job)
        deployment.call("DELETE", f"/v1/jobs/{job}")

    by_worker = {s3_need(call) for call in s3.calls if call.access_key == WORKER_ACCESS_KEY}
    by_daemon = [s3_need(call) for call in s3.calls if call.access_key != WORKER_ACCESS_KEY]
    by_daemon += [need for call in cloud.api.calls for need in call_needs(call, cloud.api)]
    assert {"s3:DeleteObject", "sqs:DeleteMessage"} <= {need[0] for need in by_daemon}
    assert [need for need in by_daemon if not allowed(CONTROLLER, *need)] == []
    assert [need for need in by_worker if not allowed(WORKER, *need)] == []


def test_neither_identity_may_touch_what_is_not_its_own():
    instance = f"arn:aws:ec2:us-east-1:{ACCOUNT}:instance/i-1"
    theirs = {f"aws:ResourceTag/{DEPLOYMENT_TAG}": "other"}
    assert not allowed(CONTROLLER, "ec2:TerminateInstances", instance, theirs)
    assert not allowed(CONTROLLER, "ec2:CreateTags", instance, theirs)
    assert not allowed(CONTROLLER, "ec2:RunInstances", instance)
    to_ec2 = {"iam:PassedToService": "ec2.amazonaws.com"}
    assert not allowed(CONTROLLER, "iam:PassRole", f"arn:aws:iam::{ACCOUNT}:role/admin", to_ec2)
    assert not allowed(CONTROLLER, "kms:Decrypt", KEY)
    assert not allowed(CONTROLLER, "kms:Decrypt", KEY, {"kms:ViaService": "s3.x.amazonaws.com"})
    assert not allowed(WORKER, "s3:PutObject", f"{BUCKET}/agents/0.zip")
    assert not allowed(WORKER, "s3:GetObject", "arn:aws:s3:::another-bucket/key")


@pytest.mark.parametrize("prefix", ["", "/jobs/doctor/trial"])
def test_the_role_for_untrusted_hosts_allows_all_that_a_session_asks_for(prefix):
    role = HOST_ROLE["Policies"][0]["PolicyDocument"]["Statement"]
    task = protocol.Task(job=JOB, run="", workdir_archive="a" * 64)
    session = json.loads(session_policy(f"s3://the-bucket{prefix}", task, "m-1"))["Statement"]
    needs = [(a, r) for each in session for a in listed(each["Action"]) for r in each["Resource"]]

    assert [need for need in needs if not allowed(role, *need)] == []
    assert not allowed(role, "s3:PutObject", f"{BUCKET}/{protocol.task_key(JOB)}")


def test_the_nodes_are_open_to_each_other_and_to_nobody_else():
    def of_type(kind):
        return [each["Properties"] for each in RESOURCES.values() if each["Type"] == kind]

    group = RESOURCES["Nodes"]["Properties"]
    assert "SecurityGroupIngress" not in group
    inward, gateway = of_type("AWS::EC2::SecurityGroupIngress")
    assert inward == {"GroupId": "Nodes", "SourceSecurityGroupId": "Nodes", "IpProtocol": "-1"}
    assert gateway["GroupId"] == "ControllerGroup"
    assert of_type("AWS::EC2::SecurityGroupEgress") == [
        {"GroupId": "Nodes", "DestinationSecurityGroupId": "Nodes", "IpProtocol": "-1"},
        {"GroupId": "Nodes", "CidrIp": "0.0.0.0/0", "IpProtocol": "-1"},
    ]
    assert RESOURCES["NodesReachOutside"]["DependsOn"] == "NodesSendEfa"
    for discovered in (group, *of_type("AWS::EC2::Subnet")):
        assert {"Key": DEPLOYMENT_TAG, "Value": "test"} in discovered["Tags"]


@pytest.mark.system
def test_cfn_lint_accepts_the_template():
    lint = [Path(sys.executable).with_name("cfn-lint"), "--include-checks=I", "-t", TEMPLATE]
    result = subprocess.run(lint, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
