"""Flex machines, which are sold for a set time: how long to ask for, and how a run ends.

Time that a run leaves unused costs nothing, but a shorter request finds room sooner. The cloud
gives no notice of the end, so the controller and the machine's agent each count down to it.
"""

import math

from supervisor.core import speed, work
from supervisor.core.machines import estimates, evictions
from supervisor.core.machines.pools import PoolOffer
from supervisor.core.observations import Noticed
from supervisor.core.spec import Market
from supervisor.core.state import Instance, RunEnd
from supervisor.core.step import Step

HEADROOM = 1.25  # times the work that is left, in case `work` is short
SPARE_S = 3600  # for a slow boot or restore, and the notice
NOTICE_S = 600  # the end is known long before, so there is no need to hurry the last save
TOGETHER_S = 3600  # a gang's nodes whose runs end this close are replaced at once
MOST_OF_A_RUN = 0.25  # that either of those two may take


def length_s(step: Step, offer: PoolOffer, market: Market) -> float | None:
    """What to ask for. None in a market whose machines run until they are removed."""
    if market != "flex":
        return None
    job, spec = step.job, step.job.spec
    # A job that has outrun its `work` is of unknown length, like one that states none.
    left_s = work.left_after_checkpoint_s(job) or math.inf
    # An elastic gang may have to work with its fewest nodes.
    working_s = left_s / speed.assured(job, offer.hardware) * spec.max_nodes / spec.min_nodes
    working_s = min(HEADROOM * working_s, spec.max_runtime_s or math.inf)
    return min(estimates.times(step).restart_s + working_s + SPARE_S, offer.longest_run_s)


def ends(step: Step) -> tuple[RunEnd, ...]:
    """Of the machines that have started, and are not being removed."""
    own = {each.id: end for each in step.job.instances if (end := _end_of(step, each))}
    if not own:
        return ()
    members = step.job.attempt.members if step.job.attempt else ()
    first = min((own[name].notice_at for name in members if name in own), default=math.inf)
    for instance in step.job.instances:
        if instance.id in members and (end := own.get(instance.id)):
            within_s = min(TOGETHER_S, MOST_OF_A_RUN * (instance.run_s or 0))
            if end.notice_at <= first + within_s:
                own[instance.id] = RunEnd(instance.id, first, end.at)
    return tuple(own.values())


def give_notice(step: Step) -> None:
    for end in ends(step):
        step.wake_at(end.notice_at)
        if step.reached(end.notice_at) and (instance := step.job.instance(end.instance)):
            notice = Noticed(instance=instance.id, kind="eviction", deadline=end.at, planned=True)
            evictions.on_notice(step, instance, notice)


def outlast_the_work(step: Step, cohort: list[Instance], working_since: float) -> bool:
    """Whether these are flex machines on which the job finishes before any is given notice."""
    job, ends_of_runs = step.job, [_end_of(step, instance) for instance in cohort]
    left_s = work.left_after_checkpoint_s(job)
    if left_s is None or not cohort:
        return False
    pace = speed.assured(job, cohort[0].offer.hardware) * len(cohort) / job.spec.max_nodes
    done_at = working_since + left_s / pace * (1 + estimates.WORK_ERROR)
    return all(end and done_at <= end.notice_at for end in ends_of_runs)


def _end_of(step: Step, instance: Instance) -> RunEnd | None:
    if instance.run_s is None or instance.launched_at is None or instance.terminating:
        return None
    at = instance.ends_at or instance.launched_at + instance.run_s
    notice_s = max(NOTICE_S, 2 * estimates.times(step).save_s)
    return RunEnd(instance.id, at - min(notice_s, MOST_OF_A_RUN * instance.run_s), at)
