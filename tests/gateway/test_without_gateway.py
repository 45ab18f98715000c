"""A cloud's machine and no gateway: `exec` goes through the bucket. EC2 and S3 are on loopback."""

import random
import signal
import subprocess

import psutil
import pytest

from tests.support.deployment import SUPERVISORCTL
from tests.support.waiting import free_port, wait_for
from workers.storage.bucket import Bucket
from workers.storage.visits import PIECE_BYTES, WINDOW

pytestmark = pytest.mark.system

NOISE = random.Random(0).randbytes((WINDOW + 2) * PIECE_BYTES)


def test_exec_works_and_the_others_say_what_to_configure(tmp_path):
    from tests.support.clouds.on_aws import on_aws  # moto takes seconds to import

    with on_aws(tmp_path) as (deployment, _, s3):
        job = deployment.submit(run="sleep 1000", envs={"GREETING": "hello"})
        deployment.wait_running(job)
        bucket = Bucket(s3.url, s3.options | s3.credentials)

        def start(script):
            command = [SUPERVISORCTL, "exec", job, "--", "sh", "-c", script]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            return subprocess.Popen(command, env=deployment.env, text=True, **pipes)

        script = "cat; echo $GREETING >&2; exit 7"
        done = deployment.ctl(
            "exec", job, "--", "sh", "-c", script, input=NOISE, text=False, check=False
        )
        assert (done.returncode, done.stderr, done.stdout == NOISE) == (7, b"hello\n", True)
        assert bucket.list(f"jobs/{job}/visits/") == []

        for words in (["ssh", job], ["forward", job, free_port()]):
            refused = deployment.ctl(*words, check=False)
            assert refused.returncode == 1
            assert "gateway: {address: HOST:PORT}" in refused.stderr
        [event] = deployment.events(job, "visit")
        assert event["message"] == "admin ran 'sh' on node 0, through the bucket"

        with start("echo $$; echo private-$GREETING; exec sleep 1000") as visitor:
            pid = int(visitor.stdout.readline())
            assert visitor.stdout.readline() == "private-hello\n"
            stored = [bucket.get(each.key, 10_000) for each in bucket.list(f"jobs/{job}/visits/")]
            assert stored
            assert not any(b"private" in (data or b"") for data in stored)
            visitor.send_signal(signal.SIGINT)
            assert visitor.wait(90) == 130
        wait_for(lambda: not psutil.pid_exists(pid), "Ctrl-C to end the command")

        with start("echo here; sleep 1000") as visitor:
            assert visitor.stdout.readline() == "here\n"
            # The command outlasts a restart, and the new address reaches the running machine.
            deployment.stop()
            with (deployment.home / "config.yaml").open("a") as config:
                config.write(f"gateway: {{address: '127.0.0.1:{free_port()}'}}\n")
            deployment.start()
            assert deployment.ctl("ssh", job, input="echo $GREETING").stdout == "hello\n"

            deployment.evict(job, 60)
            assert "evicted" in visitor.stderr.read()
            assert visitor.wait(90) == 255
