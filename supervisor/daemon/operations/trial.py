"""`doctor --launch` on one provider: a tiny job, watched from its launch to its removal."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from secrets import token_hex
from typing import Protocol

from redis import RedisError

from providers.base import Check, ProviderError
from supervisor.core.machines import billing
from supervisor.core.machines.pools import Cause, Refusal, scope_key
from supervisor.core.observations import Cancel, Drill
from supervisor.core.state import Event, Job
from supervisor.daemon.fleet.clouds import Clouds
from supervisor.daemon.operations import submission
from supervisor.daemon.operations.job_parts import Uploads
from supervisor.daemon.operations.trial_plan import TrialPlan
from supervisor.daemon.state.mirror import Mirror, Rebuilding
from supervisor.daemon.state.records import TRIAL_PREFIX, Records, job_of_instance
from workers.storage import protocol
from workers.storage.bucket import BucketError
from workers.storage.logs import read_logs

LOOK_EVERY_S = 0.25
LIST_EVERY_S = 2
CAPACITY_PATIENCE_S = 180
BOOT_LIMIT_S = 1200  # the boot script gives up after 15 minutes
STEP_LIMIT_S = 300
REMOVAL_LIMIT_S = 900
SHORTEST_NOTICE_S = 30  # a local pool may be configured to give none

_OUTAGES = (BucketError, ProviderError, Rebuilding, RedisError)
_AGAIN = "Run `doctor --launch` again, or try elsewhere with --infra or --gpu."
_ON_A_MACHINE = (
    "Check the image under providers.{provider}, or remove that setting to have the default. It "
    "must exist in the region, and have cloud-init, Python 3.11 or later and the GPU's driver."
)
_AS_A_COMMAND = (
    "Check providers.{provider}. Where it starts the agent there must be bash, Python 3.11 or "
    "later and the GPU's driver."
)
_IMAGE = "{image}"  # stands for whichever of those two suits the provider
_BUCKET = "Check that the machines' identity may read the bucket, and write to it under jobs/."
_BOOT = f"{_IMAGE} The machine must reach the bucket and a package index. {_BUCKET}"
_FIXES: dict[Cause, str] = {
    "quota": "Ask {provider} for more spot quota, or try without a GPU: --gpu none.",
    "misconfigured": "Give the controller the permission that is named, as its page in the "
    "manual says, or correct providers.{provider}.",
    "no_answer": "Check that this host can reach the cloud, and try again.",
    "boot_failed": _BOOT,
}
# Waiting mends none of these.
_LASTING: tuple[Cause, ...] = ("misconfigured", "quota", "unsupported")
# Where a cloud's words are about the image and not about the right to use it.
_ABOUT_IMAGE = re.compile("image|\\bami\\b|InvalidAMI", re.I)
_ABOUT_RIGHTS = re.compile("permission|authoriz|denied|forbidden", re.I)


class Parts(submission.Parts, Protocol):
    clouds: Clouds
    mirror: Mirror
    records: Records


class Step(Check, frozen=True, kw_only=True):
    seconds: float


class _Failed(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


class _Stopped(Exception):
    pass


def _has_hope(job: Job) -> bool:
    """Asking a pool again is none: with many pools, one or another is always being asked."""
    return any(
        each.exists or scope_key(each.offer, each.market) not in job.drought.refusals
        for each in job.instances
        if each.usable
    )


class Trial:
    """Each step returns what it saw, or None while it has not happened."""

    def __init__(self, parts: Parts, plan: TrialPlan, stop: threading.Event) -> None:
        self.id = TRIAL_PREFIX + token_hex(6)
        self.provider = plan.provider
        self.may_have_machines = False
        self._parts, self._plan, self._stop = parts, plan, stop
        self._events: list[Event] = []
        self._revision = 0
        self._drilled = False
        self._regions: set[str] = set()  # where it has been seen to have a machine

    def run(self, report: Callable[[Step], None]) -> None:
        """Removes its machines after a failure or a stop too."""
        steps = [
            ("launch", self._launch, STEP_LIMIT_S, _AGAIN),
            ("boot", self._boot, BOOT_LIMIT_S, _BOOT),
            ("GPU check", self._gpu_check, STEP_LIMIT_S, _IMAGE),
            ("checkpoint", self._checkpoint, STEP_LIMIT_S, _BUCKET),
            ("eviction", self._eviction, STEP_LIMIT_S, _BUCKET),
            ("resume", self._resume, BOOT_LIMIT_S + STEP_LIMIT_S, _BUCKET),
        ]
        try:
            with suppress(_Stopped):
                for name, look, limit_s, fix in steps:
                    step = self._timed(name, partial(self._await, look, limit_s, fix))
                    report(step)
                    if not step.ok:
                        break
        finally:
            report(self._timed("removal", self._remove, self._by_hand))

    @property
    def _by_hand(self) -> str:
        return f"Delete the machines whose tags name the job {self.id}: they may be billing."

    def _timed(self, name: str, act: Callable[[], str], otherwise: str = _AGAIN) -> Step:
        began, fix = time.monotonic(), ""
        try:
            detail = act()
        except _Failed as failure:
            detail, fix = str(failure), self._worded(failure.fix)
        except _Stopped:
            raise
        except Exception as error:  # which would end only this thread, and pass for success
            detail, fix = str(error) or type(error).__name__, otherwise
        seconds = round(time.monotonic() - began, 1)
        return Step(
            name=f"{self.provider} {name}", ok=not fix, detail=detail, fix=fix, seconds=seconds
        )

    def _worded(self, fix: str) -> str:
        traits = self._parts.clouds.providers[self.provider].traits
        image = _AS_A_COMMAND if traits.starts_as_command else _ON_A_MACHINE
        return fix.replace(_IMAGE, image).format(provider=self.provider)

    def _await(self, look: Callable[[Job], str | None], limit_s: float, fix: str) -> str:
        give_up_at, doing = time.monotonic() + limit_s, ""
        while time.monotonic() < give_up_at:
            if self._stop.is_set():
                raise _Stopped
            try:
                job = self._job()
                if seen := look(job):
                    return seen
                self._check_health(job, fix)
                doing = job.reason
            except _OUTAGES as error:
                doing = str(error)
            self._stop.wait(LOOK_EVERY_S)
        raise _Failed(f"not done after {limit_s:.0f}s: {doing}", fix)

    def _job(self) -> Job:
        """Submits it first if need be. Its id is ours, so a lost reply makes no second job."""
        parts = self._parts
        record = parts.mirror.current().get(self.id) or parts.records.newest(self.id)
        if record is None:
            self.may_have_machines = True
            submission.submit(parts, self._plan.file, {}, Uploads(None, {}), self.id)
            return self._job()
        if record.revision > self._revision:
            news = parts.records.events(self.id, self._revision, record.revision)
            self._events += [event for _, event in news]
            self._revision = record.revision
        self._regions.update(
            i.offer.region for i in record.job.instances if i.exists or i.queued_at
        )
        return record.job

    def _first(self, *kinds: str) -> Event | None:
        return next((event for event in self._events if event.kind in kinds), None)

    def _check_health(self, job: Job, fix: str) -> None:
        """A real job would go on to another machine. A trial says what went wrong on this one."""
        refusals = job.drought.refusals
        if fault := self._first("machine_fault", "setup_failed"):
            raise _Failed(fault.message, _IMAGE)
        if died := [each for each in refusals.values() if each.cause == "boot_failed"]:
            raise self._refused(died)
        if trouble := self._first("uploads_failing", "checkpoint_not_stored"):
            raise _Failed(trouble.message, _BUCKET)
        if job.outcome:
            raise _Failed(job.reason, fix)
        if taken := self._first("lost") or (None if self._drilled else self._first("notice")):
            raise _Failed(f"the cloud took the machine back: {taken.message}", _AGAIN)
        if refusals and not _has_hope(job):
            waited_s = self._parts.clock() - (job.drought.refused_since or self._parts.clock())
            # After the drill, the first machine may still hold the quota.
            lasting = not self._drilled and all(r.cause in _LASTING for r in refusals.values())
            leaving = any(instance.exists for instance in job.instances)
            if lasting or (waited_s > CAPACITY_PATIENCE_S and not leaving):
                raise self._refused(list(refusals.values()))

    def _refused(self, refusals: list[Refusal]) -> _Failed:
        worst = next((each for each in refusals if each.cause in _FIXES), refusals[0])
        fix = _FIXES.get(worst.cause, _AGAIN)
        about_image = _ABOUT_IMAGE.search(worst.detail) and not _ABOUT_RIGHTS.search(worst.detail)
        if worst.cause == "misconfigured" and about_image:
            fix = _IMAGE
        return _Failed(worst.text, fix)

    def _launch(self, job: Job) -> str | None:
        launched = self._first("launched")
        return launched.message if launched else None

    def _boot(self, job: Job) -> str | None:
        beats = (self._parts.bucket.stat(protocol.heartbeat_key(i.id)) for i in job.instances)
        if self._first("ready", "machine_fault", "setup_failed") or any(beats):
            return "the agent runs, and reports through the bucket"
        return None

    def _gpu_check(self, job: Job) -> str | None:
        if not job.attempts:
            return None
        output = "".join(part.text for part in read_logs(self._parts.bucket, self.id, 1).parts)
        if not (said := re.search("^GPUs: (.*)\n", output, re.M)):
            return None
        return f"the job sees {said[1]}" if self._plan.has_gpu else "the job runs, with no GPU"

    def _checkpoint(self, job: Job) -> str | None:
        return f"{job.checkpoint.name} is in the bucket" if job.checkpoint else None

    def _eviction(self, job: Job) -> str | None:
        if not self._drilled:
            for instance in job.instances:
                notice_s = max(instance.offer.notice_s, SHORTEST_NOTICE_S)
                drill = Drill(instance=instance.id, notice_s=notice_s)
                self._parts.reconciler.tell(self.id, drill)
            self._drilled = True
        elif job.checkpoint and job.checkpoint.name == "step-2":
            return "the job saved step-2 within the notice of a drill"
        elif job.past_attempts:
            raise _Failed("the job's last save was not stored within the notice", _BUCKET)
        return None

    def _resume(self, job: Job) -> str | None:
        if job.outcome != "succeeded":
            return None
        last = job.attempts[-1]
        return f"a new machine in {last.pool} went on from {last.resumed_from}"

    def _remove(self) -> str:
        give_up_at = time.monotonic() + REMOVAL_LIMIT_S
        while self.may_have_machines:
            try:
                if self._parts.records.newest(self.id) is None:
                    break
                job = self._job()
                if not job.outcome:
                    self._parts.reconciler.tell(self.id, Cancel())
                # The job knows of a launch under way, which the cloud may not list yet.
                left = ", ".join(self._terminate_listed() or [i.id for i in job.instances])
                if job.outcome and not left:
                    self.may_have_machines = False
                    self._sweep()
                    return self._bill(job)
            except _OUTAGES as error:
                left = str(error)
                with suppress(ProviderError):  # an outage of the bucket must not keep a machine
                    self._terminate_listed()
            if time.monotonic() > give_up_at:
                raise _Failed(f"a machine may be left: {left}", self._by_hand)
            time.sleep(LOOK_EVERY_S if self.provider == "local" else LIST_EVERY_S)
        self.may_have_machines = False
        return "nothing was launched"

    def _terminate_listed(self) -> list[str]:
        clouds, left = self._parts.clouds, []
        for region in self._regions:
            provider = clouds.take_turn(self.provider, region)
            for machine in provider.machines(region):
                if job_of_instance(machine.instance) == self.id and machine.state != "gone":
                    provider.terminate(machine.pool, machine.instance, abrupt=True)
                    left.append(machine.cloud_id)
        return left

    def _sweep(self) -> None:
        """A failed launch can leave a disk, and there may be no daemon yet to find it."""
        clouds = self._parts.clouds
        for region in clouds.providers[self.provider].regions():
            with suppress(ProviderError):  # a region that refuses this has refused the launch too
                clouds.take_turn(self.provider, region).sweep(region)

    def _bill(self, job: Job) -> str:
        if not job.bills:
            return "nothing was launched"
        cost = billing.spent(job, self._parts.clock())
        paid = "" if self.provider == "local" else f"; the trial cost ${cost:.2f}"
        return f"no machine is left, of {len(job.bills)}{paid}"
