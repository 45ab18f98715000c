"""How a job spends its slack: the time to its deadline, less the work that is left.

Slack is never regained. Waiting spends it and so does every restart, and a job with none left can
use no spot at all. So a job waits for spot only with the slack that its coming restarts will not
need, and the last of it is kept for one restart on on-demand with all unsaved work lost:

    until `wait_until`   wait for spot
    until `spot_until`   take on-demand whenever spot is refused, and go back when it returns
    until `last_call`    take on-demand for good, but keep a spot machine that works
    until `too_late`     leave even that, as one more eviction would make the job late

Flex, where the job may use it, is waited for as spot is: nobody knows when a request will start.
A machine whose run outlasts the work is kept past `last_call`. Any other is sure to be taken, and
is left as spot is.

Each of these moments moves later whenever a checkpoint is committed. The work that is left counts
at the speed of the on-demand machine that the job would fall back to, whatever it runs on now.
"""

from typing import NamedTuple

from supervisor.core import speed, work
from supervisor.core.jobs import window
from supervisor.core.machines import (
    estimates,
    placement,
)
from supervisor.core.machines.estimates import WORK_ERROR, Times
from supervisor.core.machines.placement import Choice
from supervisor.core.spec import Spec
from supervisor.core.state import Job
from supervisor.core.step import Step

REACTION_S = 60  # to hear of a death, and for the last upload
# Until they are measured, restarts are taken to need this share of the work, or of the slack if
# that is less. Spot markets turn within days, so the job's own evidence never outweighs the guess.
GUESS_OF_WORK = 1 / 12
GUESS_OF_SLACK = 0.75


class Plan(NamedTuple):
    times: Times
    speed: float  # of the fallback
    left_s: float  # the fallback's time for the work after the newest checkpoint
    reserve_s: float  # the slack that restarts are expected to take from here on
    too_late: float  # a machine launched after this finishes late
    last_call: float  # for launching on-demand

    @property
    def spot_until(self) -> float:
        """The last launch on spot that may still fail at the worst moment."""
        return self.last_call - self.times.restart_s - min(self.times.at_risk_s, self.left_s)

    @property
    def wait_until(self) -> float:
        """The margin for a short `work` comes free as work is done, and so serves as reserve."""
        return self.spot_until - max(self.reserve_s - WORK_ERROR * self.left_s, 0)

    @property
    def worthwhile_s(self) -> float:
        """The shortest stay on a machine that is worth its restart."""
        return 4 * (self.times.restart_s + self.times.at_risk_s)


def plan(step: Step) -> Plan | None:
    """None for a job with no deadline."""
    job = step.job
    spec, left_s = job.spec, work.left_after_checkpoint_s(job)
    if spec.deadline_at is None or spec.work_s is None or left_s is None:
        return None
    times = estimates.times(step)
    fallback = _fallback_speed(step, spec.deadline_at - job.submitted_at - times.restart_s)
    left_s, work_s = left_s / fallback, spec.work_s / fallback
    first_slack_s = max(spec.deadline_at - job.submitted_at - work_s, 0)
    reserve_s = _restart_share(job, work_s, job.work_kept_s / fallback, first_slack_s) * left_s
    too_late = spec.deadline_at - left_s - times.restart_s
    if not job.measures.restore_s:
        too_late -= estimates.unknown_restore_s(spec.work_s, left_s, times)
    last_call = too_late - _margin_s(times, left_s, first_slack_s)
    return Plan(times, fallback, left_s, reserve_s, too_late, last_call)


def _fallback_speed(step: Step, allowed_s: float) -> float:
    """Of the on-demand pool where work costs least, among those fast enough for the whole job.

    Judged by the work that is left, a slow pool would count again as soon as a fast one had caught
    up, and the job would find itself with no slack.
    """
    job = step.job
    if not job.spec.speeds and job.progress_kept is None:
        return 1
    hardware = {offer.hardware for offer in step.view.offers}
    assured = {name: speed.assured(job, name) for name in hardware}
    if len(set(assured.values())) <= 1:
        return min(assured.values(), default=1)
    choices = placement.ranked(step, "on-demand") or placement.ranked(step, job.spec.market)
    needed = (speed.whole_work_s(job) or 0) / max(allowed_s, 1)

    def speed_of_best(among: list[Choice]) -> float:
        # Sorted, so that a tie does not follow the ranking, which changes with the clock.
        speeds = sorted((assured[choice.offer.hardware], choice.work_price) for choice in among)
        return min(speeds, key=lambda each: (-min(each[0], needed), each[1]), default=(1, 0))[0]

    # Where the best refuses, the next may be slower.
    willing = [choice for choice in choices if not placement.last_refusal(step, choice)]
    return min(speed_of_best(choices), speed_of_best(willing or choices))


def _margin_s(times: Times, left_s: float, first_slack_s: float) -> float:
    """For a save that is cut off, a slow boot, late news and a `work` that is a little short."""
    reaction_s = min(REACTION_S, first_slack_s / 4)
    return times.save_s + times.restart_s / 4 + reaction_s + WORK_ERROR * left_s


def _restart_share(job: Job, work_s: float, done_s: float, first_slack_s: float) -> float:
    """The slack that restarts take for each second of work."""
    spent = job.phase_totals_s
    taken_s = spent.get("booting", 0) + spent.get("restoring", 0) + job.lost_s
    guess_s = min(GUESS_OF_WORK * work_s, GUESS_OF_SLACK * first_slack_s)
    return (taken_s + guess_s) / (done_s + work_s)


def check(
    spec: Spec, now: float, boot_s: float = 0, top_speed: float = 1
) -> tuple[str | None, list[str]]:
    """For submit: why the deadline cannot be met, if it cannot, and what to warn of.

    `boot_s` is the shortest `Offer.boot_s` among the pools that fit the job, and `top_speed` the
    highest speed.
    """
    if spec.deadline_at is None or spec.work_s is None:
        return None, []
    if spec.deadline_at <= now:
        return "the deadline has already passed; move policy.deadline later", []
    starts_at = window.next_start(spec, now)
    work_s = spec.work_s / top_speed
    slack_s = spec.deadline_at - starts_at - work_s
    fix = "move policy.deadline later, or lower policy.work"
    if slack_s < boot_s:
        needs = f"{_span(work_s)} of work" + (f" at speed {top_speed:g}" if top_speed != 1 else "")
        needs += f" and a {_span(boot_s)} boot" if boot_s else ""
        since = "when the start window opens" if starts_at > now else "now"
        has = _span(max(spec.deadline_at - starts_at, 0))
        return f"the deadline cannot be met: it is {has} from {since}, for {needs}; {fix}", []
    times = estimates.first_times(spec.work_s, boot_s)
    first_start_s = times.restart_s + estimates.unknown_restore_s(spec.work_s, work_s, times)
    if slack_s < first_start_s + 2 * (times.restart_s + times.at_risk_s):
        return None, [
            f"the deadline leaves {_span(slack_s)} to spare, which is no room for two restarts, "
            f"so the job may run on on-demand throughout; {fix}"
        ]
    return None, []


def _span(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 5400 else ("m", 60) if seconds >= 90 else ("s", 1)
    return f"{round(seconds / size, 1):g}{unit}"
