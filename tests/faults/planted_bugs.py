"""Mistakes that someone could make, each with the promise that it breaks."""

import math

from msgspec.structs import replace

from supervisor.alerts.outbox import Outbox
from supervisor.core.admission import allowances, parents, permits
from supervisor.core.admission.shares import Tally
from supervisor.core.jobs import attempts, budget, deadline, moves, paging, queues, room, steering
from supervisor.core.machines import billing, launches
from supervisor.core.observations import Gone, Resume
from supervisor.daemon.reconcile import agent_reports, launch_requests, reconciler
from supervisor.daemon.reconcile.launch_requests import RequestBuilder, launches_prefix
from supervisor.daemon.reconcile.performer import Performer
from supervisor.daemon.reconcile.reconciler import Reconciler
from supervisor.daemon.sources import heartbeats
from supervisor.daemon.sources.heartbeats import HeartbeatSource
from supervisor.daemon.sources.inbox import InboxSource
from supervisor.daemon.sources.listing import ListingSource
from supervisor.daemon.state.records import Records
from supervisor.daemon.state.store import Envelope
from supervisor.daemon.state.submits import Submits
from supervisor.daemon.upkeep import janitor
from tests.faults import hangs
from tests.faults.cloud import Cloud
from tests.faults.world import Bias
from workers.storage.checkpoints import retention
from workers.storage.checkpoints.store import CheckpointStore, History

BUGS = {}
SINGLE = {"num_nodes": 1, "checkpoint": {"keep": 3}}
ONE_AT_A_TIME = {"faults": ("eviction",), "limits": {"total": {"machines": 1}}, "job": SINGLE}
ON_TIME = {"work": "400s", "deadline": "700s"}
FLEX = {"market": "flex", "work": "700s"}
CUT_OFF = {
    "faults": ("price_change",),
    "lasting_s": 900,
    "job": {"num_nodes": 1, "checkpoint": {"keep": 1}, "policy": {"max_failures": 2}},
}


def breaks(promise, **bias):
    def register(plant):
        BUGS[plant.__name__] = plant, promise, Bias(**bias)
        return plant

    return register


@breaks("checkpoint lost")
def pruning_forgets_that_checkpoints_share_data(patch):
    patch(retention, "_reachable", lambda store, refs: {ref.blob for ref in refs})


@breaks("superseded attempt won", faults=("eviction",), job={"checkpoint": {"keep": 3}})
def checkpoints_are_ranked_without_their_attempt(patch):
    def history(store):
        serials = sorted(store.numbered(store.keys.commits), key=lambda serial: serial.sequence)
        return History(serials, [], [])

    patch(CheckpointStore, "history", history)


@breaks("superseded attempt won", cut_off_at="commit 2", **CUT_OFF)
def the_checkpoint_that_is_being_restored_is_pruned_for_a_late_one(patch):
    patch(janitor, "_floor", lambda job: None)


@breaks("run twice", cut_off_at="succeeded", **CUT_OFF)
def a_machine_is_written_off_without_its_last_report(patch):
    patch(reconciler, "last_words", lambda *_: [])


@breaks("cancel lost")
def a_cancel_is_acknowledged_before_it_is_recorded(patch):
    def tell(reconciler, job, *observations):
        reconciler._store.post([(job, Envelope(seen)) for seen in observations], 0)

    patch(Reconciler, "tell", tell)


@breaks("run twice")
def a_machine_is_buried_without_its_last_report(patch):
    original = InboxSource._read

    def read(source, entry):
        found = original(source, entry)
        return None if found and found[1].observation.exit else found

    patch(agent_reports.protocol, "heartbeat_key", lambda instance: "heartbeats/nobody")
    patch(InboxSource, "_read", read)


@breaks("false crash", faults=("eviction",), job={"num_nodes": 2})
def a_crash_is_counted_whatever_became_of_the_peers(patch):
    original = attempts._verdict

    def verdict(step, attempt):
        crashed = any(ending.kind == "crashed" for ending in attempt.exits.values())
        return "crashed" if crashed else original(step, attempt)

    patch(attempts, "_verdict", verdict)


@breaks("unrecorded launch")
def a_decision_is_kept_only_in_redis(patch):
    original = Records.append
    patch(Records, "append", lambda self, record: record.revision > 1 or original(self, record))


@breaks("leaked")
def a_released_machine_is_assumed_gone(patch):
    patch(Performer, "_terminate", _assume_gone)
    patch(launches, "_adopt_stray", lambda *_: None)


@breaks("wrongly destroyed")
def unknown_machines_are_terminated(patch):
    def strays(source, machines, records):
        for machine in machines:
            source._provider.terminate(machine.pool, machine.instance)
        return []

    patch(ListingSource, "_strays", strays)


@breaks("wrongly destroyed")
def a_listing_is_believed_at_once(patch):
    patch(Cloud, "listing_lag_s", 0)


@breaks("page not sent")
def a_failed_job_pages_nobody(patch):
    patch(paging, "_failure", lambda step: iter(()))


@breaks("page not resolved")
def resolves_are_never_sent(patch):
    original = Outbox.due
    patch(Outbox, "due", lambda *given: [due for due in original(*given) if due[1] == "firing"])


@breaks("no progress")
def a_job_gets_no_timer(patch):
    def set_timer(reconciler, job, record, leased):
        reconciler._store.schedule(job, record.revision if record else 0, None)

    patch(Reconciler, "_set_timer", set_timer)


@breaks("spinning")
def every_job_is_polled(patch):
    def set_timer(reconciler, job, record, leased):
        reconciler._store.schedule(job, record.revision if record else 0, reconciler._clock() + 2)

    patch(Reconciler, "_set_timer", set_timer)


@breaks("two outcomes", acts=("cancel", "resume"))
def a_resume_is_applied_again_at_the_next_cancel(patch):
    resumed, original = set(), reconciler.decide

    def decide(job, observations, view, now):
        if job.outcome == "cancelled" and job.id in resumed:
            observations = [Resume(), *observations]
        elif job.outcome and any(isinstance(seen, Resume) for seen in observations):
            resumed.add(job.id)
        elif not job.launch_count:
            resumed.clear()
        return original(job, observations, view, now)

    patch(reconciler, "decide", decide)


@breaks("page not sent", job={"array": 2, "policy": {"budget": 0.1}})
def only_the_first_member_of_a_group_pages_its_failure(patch):
    original = paging._failure
    patch(paging, "_failure", lambda step: () if step.job.spec.group_index else original(step))


@breaks("wrong outcome", job={"policy": {"budget": 20}})
def every_job_with_a_budget_fails_at_its_start(patch):
    patch(budget, "_covers", lambda *_: False)


@breaks("wrong outcome", faults=("price_change",), job={"array": 2, "policy": {"budget": 3}})
def a_members_allowance_is_never_topped_up(patch):
    original = allowances.deal

    def deal(total, spent, members, active, entering):
        dealt = original(total, spent, members, active, entering)
        return dealt | {job.id: job.spec.budget for job in active}

    patch(allowances, "deal", deal)


@breaks("overspent", faults=("eviction",), job={"policy": {"budget": 1}})
def machines_that_are_gone_do_not_count_against_the_budget(patch):
    def spent(job, now):
        return sum(billing.cost_until(instance, now) for instance in job.instances)

    patch(billing, "spent", spent)


@breaks("overspent", faults=("redis_outage",), job={"num_nodes": 1, "policy": {"budget": 0.7}})
def the_agent_is_not_told_when_the_budget_runs_out(patch):
    original = Performer._publish

    def publish(performer, job):
        return original(performer, replace(job, orders=replace(job.orders, stop_by=None)))

    patch(Performer, "_publish", publish)


@breaks("overspent", job={"array": 2, "policy": {"budget": 1}})
def every_member_is_allowed_the_whole_budget(patch):
    def deal(total, spent, members, active, entering):
        return {job.id: total for job in active + entering}

    patch(allowances, "deal", deal)


@breaks("half a group", job={"array": 4})
def an_interrupted_submit_is_never_finished(patch):
    patch(Submits, "all_open", lambda submits: [])


@breaks("late", faults=("drought",), job={"policy": ON_TIME})
def a_deadline_never_buys_on_demand(patch):
    patch(deadline, "plan", lambda step: None)


@breaks("wrongly destroyed", faults=("write_hang",), lasting_s=600, job={"num_nodes": 1})
def silence_is_judged_while_the_bucket_hangs(patch):
    original = HeartbeatSource.tick

    def tick(source):
        patch(heartbeats, "probe", lambda bucket: source._parts.clock())
        original(source)

    patch(HeartbeatSource, "tick", tick)
    patch(HeartbeatSource, "_watched_s", lambda source, now: math.inf)


@breaks("page not sent", faults=("bucket_hang",), lasting_s=600)
def the_probe_waits_for_as_long_as_the_bucket_takes(patch):
    patch(hangs, "PATIENCE_S", 10**6)


@breaks("over the limit", **ONE_AT_A_TIME)
def machines_that_are_leaving_do_not_count(patch):
    original = room.taken
    patch(room, "taken", lambda limits, held: original(limits, [i for i in held if i.usable]))


@breaks("over the limit", **ONE_AT_A_TIME)
def the_machines_of_other_jobs_do_not_count(patch):
    patch(Tally, "add", lambda tally, owner, room, in_total=True: None)


@breaks("ran before its parent", faults=("kill",), pipeline=True, acts=("cancel",))
def a_parent_that_has_ended_counts_as_a_success(patch):
    original = parents._trouble

    def trouble(name, parent):
        return None if all(job.outcome for job in parent.jobs) else original(name, parent)

    patch(parents, "_trouble", trouble)


@breaks("no progress", faults=("eviction",), pipeline=True)
def a_stored_permit_is_never_told(patch):
    patch(permits, "untold", lambda admission, jobs: {})


@breaks("old code", faults=("kill",), acts=("update_code",))
def a_machine_boots_the_first_version(patch):
    original = RequestBuilder.plan
    patch(RequestBuilder, "plan", lambda builder, *given, **named: original(builder, *given[:6]))


@breaks("update lost", faults=("kill",), acts=("update_code",))
def new_code_for_a_running_job_is_dropped(patch):
    original = steering.revise
    patch(steering, "revise", lambda step, new: step.job.attempt or original(step, new))


@breaks("superseded attempt won", faults=("kill",), acts=("cancel", "resume_at"), job=SINGLE)
def the_agent_is_not_told_of_going_back(patch):
    original = Performer._publish

    def publish(performer, job):
        return original(performer, replace(job, orders=replace(job.orders, rewind=None)))

    patch(Performer, "_publish", publish)


@breaks("sent twice", faults=("cloud_outage",), traits=("no tokens",))
def a_launch_with_no_token_is_replayed(patch):
    original = Performer._launch

    def launch(performer, record, instance, **named):
        performer._bucket.delete([f"{launches_prefix(record.job.id)}{instance.id}.json"])
        return original(performer, record, instance, **named)

    patch(Performer, "_launch", launch)


@breaks("second machine", faults=("eviction",), traits=("no tokens",))
def an_agent_is_not_told_that_it_may_have_a_twin(patch):
    original = launch_requests.start_of
    patch(launch_requests, "start_of", lambda *given: original(*given) | {"may_have_twin": False})


@breaks("leaked", faults=("drought",), lasting_s=10**6, acts=("cancel",), traits=("queues",))
def a_queued_request_is_forgotten_and_not_withdrawn(patch):
    original = Performer._terminate

    def terminate(performer, instance):
        return (original if instance.exists else _assume_gone)(performer, instance)

    patch(Performer, "_terminate", terminate)
    patch(launches, "_adopt_stray", lambda *_: None)


@breaks("billed for nothing", faults=("drought",), traits=("queues",))
def a_queued_request_is_taken_for_a_machine(patch):
    patch(launches, "_on_queued", lambda step, instance, seen: launches.presume(step, instance, 0))


@breaks("billed for nothing", faults=("drought",), traits=("queues",))
def the_time_in_a_queue_is_billed(patch):
    def date_start(step, instance, at):
        instance.launched_at = instance.requested_at

    patch(launches, "_date_start", date_start)


@breaks("page not sent", faults=("drought",), lasting_s=3000, traits=("queues",), job=SINGLE)
def a_queued_request_ends_a_drought(patch):
    original = paging._lacks_capacity
    patch(paging, "_lacks_capacity", lambda step: not step.job.instances and original(step))


@breaks("late", faults=("drought",), lasting_s=3000, traits=("queues",), job={"policy": ON_TIME})
def a_deadline_waits_for_a_queue(patch):
    patch(queues, "_patience_ends_at", lambda step, instance: step.now + 3600)
    patch(moves, "reason_to_give_up", lambda step, cohort: None)


@breaks("cut off", faults=("redis_outage",), lasting_s=600, traits=("flex",), job={"policy": FLEX})
def the_agent_is_not_told_when_its_run_ends(patch):
    original = Performer._publish

    def publish(performer, job):
        return original(performer, replace(job, orders=replace(job.orders, run_ends=())))

    patch(Performer, "_publish", publish)


def _assume_gone(performer, instance):
    return Gone(instance=instance.id)
