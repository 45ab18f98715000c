"""The machine that deploy/aws/template.yaml can make for the daemon."""

import re
import subprocess

import httpx
import pytest
import yaml

from providers.base import DEPLOYMENT_TAG
from supervisor.files.config import Config
from tests.support.clouds.aws import Harness
from tests.support.clouds.aws_stack import TEMPLATE, VALUES, allowed, s3_need
from tests.support.controller_machine import REPOSITORY, ControllerMachine, release
from tests.support.deployment import Deployment
from tests.support.waiting import free_port


class Loader(yaml.SafeLoader):
    """Reads `!Name x` as {"!Name": x}."""

    def intrinsic(self, name, node):
        is_list = isinstance(node, yaml.SequenceNode)
        return {f"!{name}": self.construct_sequence(node, deep=True) if is_list else node.value}


Loader.add_multi_constructor("!", Loader.intrinsic)
STACK = yaml.load(TEMPLATE.read_text(), Loader)


def stack(**parameters):
    """The resources that CloudFormation would make, by name."""
    values = {name: each.get("Default") for name, each in STACK["Parameters"].items()}
    values |= VALUES | {"GatewayAddress": "203.0.113.7"} | parameters
    own = values["ControllerBucket"]
    values |= {"ControllerStore": own, "ControllerStore.Arn": f"arn:aws:s3:::{own}"}

    def fill(text, more):
        return re.sub(r"\$\{(.+?)\}", lambda name: (values | more)[name[1]], text)

    functions = {
        "!And": all,
        "!Or": any,
        "!If": lambda items: items[1 if resolved(STACK["Conditions"][items[0]]) else 2],
        "!Not": lambda items: not items[0],
        "!Equals": lambda items: items[0] == items[1],
        "!Condition": lambda name: resolved(STACK["Conditions"][name]),
        "!Ref": lambda name: values.get(name, name),
        "!GetAtt": lambda name: values.get(name, name),
        "!Sub": lambda what: fill(what, {}) if isinstance(what, str) else fill(*what),
    }

    def resolved(node):
        if isinstance(node, list):
            return [resolved(each) for each in node]
        if not isinstance(node, dict):
            return node
        for name in node.keys() & functions.keys():
            return functions[name](resolved(node[name]))
        return {name: resolved(each) for name, each in node.items()}

    return {
        name: resolved(each)
        for name, each in STACK["Resources"].items()
        if "Condition" not in each or resolved({"!Condition": each["Condition"]})
    }


@pytest.mark.parametrize(
    ("parameters", "machines", "buckets"),
    [
        ({}, 0, 1),
        ({"ControllerBucket": "own"}, 1, 2),
        ({"ControllerBucket": "own", "ControllerType": "none"}, 0, 2),
        ({"ControllerBucket": "own", "FirstRegion": "false"}, 0, 0),
    ],
)
def test_a_machine_is_made_only_when_asked_for(parameters, machines, buckets):
    kinds = [each["Type"] for each in stack(**parameters).values()]
    assert kinds.count("AWS::EC2::Instance") == machines
    assert kinds.count("AWS::S3::Bucket") == buckets


def test_the_template_copies_the_shared_script_and_its_own_configuration():
    user_data = STACK["Resources"]["Controller"]["Properties"]["UserData"]
    script, values = user_data["Fn::Base64"]["!Sub"]
    assert script == (REPOSITORY / "deploy/controller/boot.sh").read_text()
    printed = STACK["Outputs"]["Configuration"]["Value"]["!Sub"]
    assert values["config"]["!Sub"][0] == printed + "${gateway}"


@pytest.mark.parametrize("is_open", [False, True])
def test_the_gateway_has_a_port_and_an_address_only_when_asked_for(is_open):
    asked = {"OpenGateway": "true"} if is_open else {}
    made = stack(ControllerBucket="own", **asked)
    user_data = made["Controller"]["Properties"]["UserData"]["Fn::Base64"]
    text = re.search("config.yaml <<'END'\n(.*?)END", user_data, re.DOTALL)[1]
    rules = [each["Properties"] for each in made.values() if each["Type"].endswith("GroupIngress")]

    gateway = Config.model_validate(yaml.safe_load(text)).gateway
    ports = [(r["FromPort"], r["ToPort"]) for r in rules if r["GroupId"] == "ControllerGroup"]
    assert (gateway.address, ports) == (
        (("203.0.113.7:8471",), [(8471, 8471)]) if is_open else ((), [])
    )


def test_the_machine_and_its_bucket_are_closed_to_jobs():
    made = stack(ControllerBucket="own")
    assert {
        "Sid": "WhateverJobPolicyArnAllows",
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:*",
        "Resource": ["arn:aws:s3:::own", "arn:aws:s3:::own/*"],
        "Condition": {"ArnEquals": {"aws:PrincipalArn": VALUES["WorkerRole.Arn"]}},
    } in made["ControllerStorePolicy"]["Properties"]["PolicyDocument"]["Statement"]
    assert made["ControllerStore"]["DeletionPolicy"].startswith("Retain")
    (interface,) = made["Controller"]["Properties"]["NetworkInterfaces"]
    assert interface["GroupSet"] == ["ControllerGroup"]
    assert made["ControllerGroup"]["Properties"].keys() == {"GroupDescription", "VpcId"}
    assert DEPLOYMENT_TAG not in str(made["Controller"])


@pytest.mark.system
def test_the_user_data_installs_a_daemon_that_answers_to_the_token_in_the_bucket(tmp_path):
    from tests.support.clouds.aws_s3 import LoopbackS3  # moto takes seconds to import

    with Harness(tmp_path / "aws") as cloud, LoopbackS3() as own, LoopbackS3() as jobs:
        made = stack(ControllerBucket=own.name, Bucket=jobs.name)
        identity = {"AWS_ENDPOINT_URL": own.options["endpoint"], "AWS_ALLOW_HTTP": "true"}
        user_data = made["Controller"]["Properties"]["UserData"]["Fn::Base64"]
        machine = ControllerMachine(tmp_path / "machine", user_data, identity, real_pip=True)
        assert f"waiting for release.tar in {own.url}" in machine.update(check=False)

        listen = f"127.0.0.1:{free_port()}"
        loopback = {"bucket_options": jobs.options, "providers": {"aws": cloud.config()}}
        own.bucket().put("config.yaml", yaml.safe_dump(loopback | {"listen": listen}).encode())
        own.bucket().put("release.tar", release())
        assert machine.update().startswith("running release")

        unit = (machine.units / "spot-supervisor.service").read_text()
        command = re.search("^ExecStart=(.*)", unit, re.M)[1].split()
        daemon = Deployment(tmp_path, env=machine.environment())
        daemon.command = [re.sub("^/", f"{machine.root}/", word) for word in command]
        with daemon:
            bearer = {"Authorization": f"Bearer {own.bucket().get('token', 100).decode()}"}
            assert httpx.get(f"http://{listen}/v1/jobs", headers=bearer).status_code == 200
            assert httpx.get(f"http://{listen}/v1/jobs").status_code == 401
        doctor = [machine.root / "usr/local/bin/supervisorctl", "doctor"]
        said = subprocess.run(doctor, env=machine.env, capture_output=True, text=True).stdout
        assert f"bucket write: {jobs.url}" in said

    policy = made["ControllerMachinePolicy"]["Properties"]["PolicyDocument"]["Statement"]
    arn = f"arn:aws:s3:::{own.name}"
    needs = {s3_need(call, arn) for call in own.calls if call.access_key == "testing"}
    assert ("s3:PutObject", f"{arn}/secrets_key") in needs
    assert [need for need in needs if not allowed(policy, *need)] == []
    assert not allowed(policy, "s3:PutObject", f"{arn}/release.tar")
