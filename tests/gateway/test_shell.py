"""Stock OpenSSH and the commands, from another network than the machine's, which lets nobody in.

The daemon and its machine are in `cloud`. The user and two gateways are in `office`.
"""

import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import yaml

from tests.support.deployment import SUPERVISORCTL, Deployment
from tests.support.visitors import Networks, Terminal
from tests.support.waiting import wait_for

pytestmark = pytest.mark.system

PORTS = (8471, 8472)
SERVER = 'echo served-by-the-job > index.html; exec "$PYTHON" -m http.server 8000'
NOISE = random.Random(0).randbytes(3_000_000)


class Office:
    def __init__(self, folder, networks, deployment):
        self.folder = folder
        self.networks = networks
        self.deployment = deployment
        self.gateways = []
        self.job = deployment.submit(
            name="Demo",
            run=SERVER,
            envs={"PYTHON": sys.executable, "GREETING": "it's me"},
            secrets=["TOKEN"],
            secret_values={"TOKEN": "hush-hush"},
        )

    def command(self, *words):
        return [*self.networks.office, *map(str, words)]

    def run(self, *words, input=b""):
        options = {"env": self.deployment.env, "capture_output": True, "timeout": 200}
        return subprocess.run(self.command(*words), input=input, **options)

    def exec(self, *command, input=b""):
        return self.run(SUPERVISORCTL, "exec", self.job, "--", *command, input=input)

    @contextmanager
    def running(self, *words, env=None, **options):
        env = self.deployment.env | (env or {})
        options = {"stdin": subprocess.DEVNULL, **options}
        with subprocess.Popen(self.command(*words), env=env, **options) as process:
            try:
                yield process
            finally:
                process.terminate()

    def fetch(self, address):
        program = f"import urllib.request as u; print(u.urlopen('http://{address}').read())"
        return self.run(sys.executable, "-c", program)

    def reaches_the_job(self, port):
        return b"served-by-the-job" in self.fetch(f"127.0.0.1:{port}").stdout

    def processes(self, word):
        """Of this deployment's machines."""
        return [
            each
            for each in psutil.process_iter(["cmdline", "environ"])
            if word in (each.info["cmdline"] or ())
            and str(self.folder) in (each.info["environ"] or {}).get("SIMULATED_MACHINE_DISK", "")
        ]


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shell")
    config = {
        "secrets_key": "what-daemon-and-gateways-share",
        "gateway": {"address": [f"{Networks.OFFICE}:{port}" for port in PORTS], "separate": True},
    }
    (folder / "gateway.yaml").write_text(yaml.safe_dump(config))
    with ExitStack() as cleanup:
        networks = cleanup.enter_context(Networks())
        deployment = Deployment(folder / "a 100% odd name", **config)
        deployment.command = [*networks.cloud, *deployment.command]
        office = Office(folder, networks, cleanup.enter_context(deployment))
        for listen in ([], ["--listen", f"{Networks.OFFICE}:{PORTS[1]}"]):
            words = SUPERVISORCTL, "gateway", "--config", folder / "gateway.yaml", *listen
            alone = {"SPOT_HOME": str(folder / "no-state")}
            office.gateways.append(cleanup.enter_context(office.running(*words, env=alone)))
        deployment.wait_running(office.job)
        wait_for(lambda: office.exec("cat", "index.html").returncode == 0, "the job's server")
        office.config = folder / "ssh_config"
        office.config.write_bytes(office.run(SUPERVISORCTL, "ssh-config").stdout)
        yield office


def test_the_machine_takes_no_connection_and_has_opened_no_port(office):
    assert b"refused" in office.fetch(f"{Networks.CLOUD}:8000").stderr
    [access] = office.processes("workers.access")
    program = f"""import psutil
for each in psutil.Process({access.pid}).net_connections(): print(each.status, *each.raddr)"""
    command = [*office.networks.cloud, sys.executable, "-c", program]
    tunnels = [f"ESTABLISHED {Networks.OFFICE} {port}" for port in PORTS]

    def sockets():
        return sorted(subprocess.check_output(command, text=True).splitlines())

    wait_for(lambda: sockets() == tunnels, sockets)


def test_exec_passes_the_streams_and_the_exit_code_and_is_recorded(office):
    script = 'cat; echo "$GREETING $TOKEN $SPOT_ATTEMPT $1 $(cat index.html)" >&2; exit 7'

    done = office.exec("sh", "-c", script, "sh", "$(a  b) *", input=NOISE)

    assert done.stderr == b"it's me hush-hush 1 $(a  b) * served-by-the-job\n"
    assert (done.returncode, done.stdout == NOISE) == (7, True)
    assert (
        office.deployment.events(office.job, "visit")[-1]["message"] == "admin ran 'sh' on node 0"
    )


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        (["no-such-program"], 127, b"not found"),
        (["sh", "-c", "kill -9 $$"], 137, b""),
        (["sh", "-c", "exit 255"], 255, b""),
    ],
)
def test_exec_ends_as_a_shell_would(office, command, code, said):
    done = office.exec(*command, input=NOISE)
    assert done.returncode == code
    assert said in done.stderr if said else done.stderr == b""


def test_a_visitors_processes_end_with_the_visit(office):
    assert office.exec("sh", "-c", "setsid sleep 7101 & sleep 7101 &").returncode == 0
    wait_for(lambda: not office.processes("7101"), "what it left behind to be killed")

    with office.running(SUPERVISORCTL, "exec", office.job, "--", "sleep", "7102") as visitor:
        wait_for(lambda: office.processes("7102"), "the command")
        visitor.kill()
    wait_for(lambda: not office.processes("7102"), "the command to be killed")


def test_exec_ends_when_its_reader_does(office):
    words = SUPERVISORCTL, "exec", office.job, "--", "yes"
    with office.running(*words, stdout=subprocess.PIPE) as visitor:
        assert visitor.stdout.readline() == b"y\n"
        visitor.stdout.close()
        assert visitor.wait(90) == 128 + signal.SIGPIPE


@pytest.mark.parametrize("client", ["stock", "ours"])
def test_ssh_gets_a_terminal_that_resizes_and_interrupts(office, client):
    stock = ["ssh", "-F", office.config, "Demo.spot"]
    words = stock if client == "stock" else [SUPERVISORCTL, "ssh", "Demo"]
    # Stock ssh needs none of our variables, as when an editor starts it.
    env = os.environ if client == "stock" else office.deployment.env
    with Terminal(office.command(*words), env) as terminal:
        terminal.await_shell()
        terminal.type('echo "$TERM $(stty size) $GREETING $(cat index.html)"\n')
        terminal.expect("xterm 30 100 it's me served-by-the-job")
        terminal.resize(132, 43)
        terminal.type("until stty size | grep 132; do sleep 0.1; done; sleep 7103\n")
        terminal.expect("43 132")
        wait_for(lambda: office.processes("7103"), "the command")
        terminal.type("\x03")
        wait_for(lambda: not office.processes("7103"), "Ctrl-C to end it")
        terminal.type("exit 5\n")
        assert terminal.process.wait(90) == 5


def test_stock_ssh_forwards_to_the_machines_loopback_and_opens_no_port_there(office):
    ssh = "ssh", "-F", office.config, "-oExitOnForwardFailure=yes"
    with office.running(*ssh, "-N", "-L9001:localhost:8000", "node0.Demo.spot"):
        wait_for(lambda: office.reaches_the_job(9001), "the forward")

    assert b"forwarding failed" in office.run(*ssh, "-N", "-R9002:localhost:1", "Demo.spot").stderr
    assert b"own localhost" in office.run(*ssh, f"-W{Networks.CLOUD}:8000", "Demo.spot").stderr


def test_rsync_sftp_and_scp_copy_files(office, tmp_path):
    (tmp_path / "sent").write_bytes(NOISE)
    batch = f"mkdir d\nrename by-rsync d/moved\nln -s d link\nget link/moved {tmp_path}/by-sftp\n"
    for words, input in (
        (["rsync", "-e", f"ssh -F {office.config}", tmp_path / "sent", "Demo.spot:by-rsync"], ""),
        (["sftp", "-F", office.config, "-b-", "Demo.spot"], batch),
        (["scp", "-F", office.config, tmp_path / "by-sftp", "Demo.spot:by-scp"], ""),
    ):
        done = office.run(*words, input=input.encode())
        assert done.returncode == 0, done.stderr

    assert office.exec("cat", "by-scp").stdout == NOISE


def test_the_second_gateway_serves_when_the_first_has_gone_and_needs_no_daemon(office):
    office.gateways[0].terminate()
    assert office.gateways[0].wait(60) == 0

    with office.running(SUPERVISORCTL, "forward", office.job, "8000", "--local", "9003") as forward:
        wait_for(lambda: office.reaches_the_job(9003), "the forward")
        office.deployment.kill()
        assert office.reaches_the_job(9003)
        forward.send_signal(signal.SIGINT)
        assert forward.wait(60) == 130
    office.deployment.start()
