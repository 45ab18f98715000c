"""The controller's part of a launch, for tests that drive a provider directly."""

import hashlib
import re
import shlex
from unittest.mock import Mock

from providers.base import KEY_PLACEHOLDER, Order, OutcomeUnknown
from supervisor.daemon import deployment
from supervisor.daemon.fleet.catalog import place_of
from supervisor.daemon.reconcile.launch_requests import RequestBuilder, start_of
from supervisor.daemon.state.records import Profile
from tests.support.waiting import wait_for
from workers.storage import boot, protocol
from workers.storage.sealing import derive_job_key

JOB = "job-1"
JOB_KEY = derive_job_key("a key for tests", JOB)
IDLE_SCRIPT = f"#!/bin/bash\nkey={KEY_PLACEHOLDER}\nexec sleep 600\n"


def order(pool, instance, market="spot", boot_script=IDLE_SCRIPT, **more):
    return Order(
        instance=instance, job=JOB, pool=pool, market=market, boot_script=boot_script, **more
    )


def send(provider, pool, request):
    """Replays an unknown outcome where that is safe, as the controller does."""

    def attempt():
        try:
            return provider.launch(pool, request, JOB_KEY)
        except OutcomeUnknown:
            if not provider.traits.has_launch_tokens:
                raise
            return None

    return wait_for(attempt, "the launch to have an outcome")


def launch(provider, pool, instance, **more):
    return send(provider, pool, provider.plan(order(pool, instance, **more)))


def listed(provider, pool):
    return {machine.instance: machine for machine in provider.machines(pool.region)}


def started(provider, pool, instance):
    """The machine as it is listed once it has left the queue."""

    def found():
        machine = listed(provider, pool).get(instance)
        return machine if machine and machine.state != "queued" else None

    return wait_for(found, f"{instance} to start")


def existing(provider, pool):
    return {name for name, machine in listed(provider, pool).items() if machine.state != "gone"}


def remove(provider, pool, instance):
    def gone():
        return provider.terminate(pool, instance) or instance not in existing(provider, pool)

    wait_for(gone, f"{instance} to be gone")


def agent_script(provider, pool, instance, bucket, run="true", **boot_fields):
    """Store the agent and a task, and return the script that boots into them."""
    sha256 = hashlib.sha256(boot.bundle()).hexdigest()
    bucket.put(boot.bundle_key(sha256), boot.bundle())
    task = protocol.Task(job=JOB, run=run, running_poll_s=0.2)
    bucket.put(protocol.task_key(JOB), protocol.encode(task))
    guest = provider.guest(pool, instance)
    notice_s = 120 if provider.traits.starts_as_command else 0
    boot_fields = {"notice_s": notice_s, **start_of(provider.traits, guest), **boot_fields}
    record = protocol.Boot(
        job=JOB,
        instance=instance,
        bucket_url=bucket.url,
        cloud=guest.cloud,
        metadata_url=guest.metadata_url,
        cloud_settings=guest.settings,
        **boot_fields,
    )
    return boot.boot_script(record, sha256, KEY_PLACEHOLDER, None, guest.scratch)


def boot_data(config, home, pool):
    """What a daemon with this configuration tells a machine in the pool. Calls no cloud."""
    real = deployment.open_providers(config)[pool.provider]
    provider = Mock(guest=real.guest, traits=real.traits, plan=lambda order: order.boot_script)
    builder = RequestBuilder(deployment.bucket_access(config, home), "0" * 64, "a key for tests")
    script = builder.plan(provider, JOB, "m-1", place_of(pool), "spot", Profile())
    [text] = shlex.split(re.search("^boot=(.*)$", script, re.MULTILINE)[1])
    return protocol.decode(text.encode(), protocol.Boot)


def wait_for_report(bucket, instance, condition, what):
    def found():
        for entry in bucket.list(protocol.INBOX):
            data = bucket.get(entry.key, protocol.MAX_REPORT_BYTES)
            report = protocol.decode(data, protocol.Report)
            if report.instance == instance and condition(report):
                return report
        return None

    return wait_for(found, f"{instance} to report {what}")


def dismiss(bucket, instance):
    control = protocol.Control(revision=1, dismissed=(instance,))
    bucket.put(protocol.control_key(JOB), protocol.encode(control))
