"""What can be checked without a Docker engine."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from supervisor.files.config import GatewaySection, load_config

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()
SECRETS = {"SPOT_TOKEN": "a" * 64, "SPOT_SECRETS_KEY": "b" * 64}


def instructions(name):
    lines = (line.split() for line in DOCKERFILE.splitlines())
    return [words[1:] for words in lines if words[:1] == [name]]


def test_the_build_is_given_all_that_the_wheel_is_made_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["project"]["readme"], *wheel["packages"]}
    needed |= {path.split("/")[0] for path in wheel.get("force-include", {})}
    copies = [words for words in instructions("COPY") if not words[0].startswith("--from")]
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    assert {source for words in copies for source in words[:-1]} == needed == admitted


def test_the_image_runs_as_the_user_that_it_creates():
    [[user]] = instructions("USER")
    assert int(user) > 0
    assert f"useradd --uid {user} " in DOCKERFILE


def compose_config(environment, *more):
    command = ["docker-compose", "-f", ROOT / "deploy/compose.yaml", "--env-file", os.devnull]
    return subprocess.run(
        [*command, *more, "config", "--format", "json"],
        env={"PATH": os.environ["PATH"], **environment},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def compose():
    result = compose_config(SECRETS)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.system
def test_compose_keeps_redis_persistent_and_private(compose):
    redis = compose["services"]["redis"]
    assert "--appendonly yes" in " ".join(redis["command"])
    assert [(v["type"], v["target"]) for v in redis["volumes"]] == [("volume", "/data")]
    assert "ports" not in redis
    assert all(compose["networks"][name]["internal"] for name in redis["networks"])


@pytest.mark.system
def test_the_daemon_accepts_the_configuration_that_compose_gives_it(compose, tmp_path, monkeypatch):
    service = compose["services"]["supervisor"]
    for name, value in service["environment"].items():
        monkeypatch.setenv(name, value)
    # `config` prints a file that Compose could read again, so dollars are still doubled.
    content = compose["configs"]["supervisor"]["content"].replace("$$", "$")
    (tmp_path / "config.yaml").write_text(content)
    config = load_config(None, tmp_path)
    assert config.token.get_secret_value() == SECRETS["SPOT_TOKEN"]
    assert config.secrets_key.get_secret_value() == SECRETS["SPOT_SECRETS_KEY"]
    [port] = service["ports"]
    assert (port["host_ip"], port["target"]) == ("127.0.0.1", config.listen_address()[1])
    assert not config.gateway.address


@pytest.mark.system
def test_the_second_file_publishes_the_port_that_the_gateway_listens_on():
    more = "-f", ROOT / "deploy/compose.gateway.yaml"
    assert "SPOT_GATEWAY_HOST" in compose_config(SECRETS, *more).stderr

    compose = json.loads(compose_config(SECRETS | {"SPOT_GATEWAY_HOST": "spot.test"}, *more).stdout)

    written = yaml.safe_load(compose["configs"]["supervisor"]["content"])["gateway"]
    gateway = GatewaySection.model_validate(written)
    [port] = (each for each in compose["services"]["supervisor"]["ports"] if "host_ip" not in each)
    assert gateway.address == (f"spot.test:{port['published']}",)
    assert gateway.listen_address() == ("", port["target"])


@pytest.mark.system
@pytest.mark.parametrize("missing", SECRETS)
def test_compose_will_not_start_without_a_secret(missing):
    result = compose_config({name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode != 0
    assert missing in result.stderr
