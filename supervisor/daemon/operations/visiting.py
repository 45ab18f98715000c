"""Lets a user into a job's machine, and records who it was."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from supervisor.core.observations import Visit
from supervisor.core.state import Instance, Job, split_instance_id
from supervisor.daemon.errors import NotFound, RequestError, WrongState
from supervisor.daemon.reconcile.launch_requests import RequestBuilder
from supervisor.daemon.reconcile.reconciler import Reconciler
from workers.storage import tickets, visits
from workers.storage.bucket import Bucket
from workers.storage.protocol import BadRecord
from workers.storage.tickets import Machine

REACHABLE_S = 600  # after each visit, so that the next finds the tunnel open
TICKET_S = 120
ORDER_S = 60
PULSE_S = 60
_GOING = {"leaving": "is being evicted or shut down", "killed": "was evicted"}


class Parts(Protocol):
    bucket: Bucket
    builder: RequestBuilder
    clock: Callable[[], float]
    reconciler: Reconciler


class Entry(NamedTuple):
    job: str
    instance: str
    user: str
    deed: str  # for the job's events


class Granted(NamedTuple):
    ticket: str
    expires_at: float
    host_key: str


def machine_of(job: Job, node: int) -> Instance:
    """By its rank in the newest attempt, or in order of launch if that has no machine left."""
    here = {i.id: i for i in job.instances if i.exists and not i.released}
    newest = job.attempts[-1].members if job.attempts else ()
    usable = [name for name, instance in here.items() if instance.usable]
    names = newest if job.attempt or set(newest) & set(usable) else usable or list(here)
    if not names:
        advice = (
            "`policy.keep_failed` would have kept it" if job.outcome == "failed" else job.reason
        )
        raise WrongState(f"{job.id} has no machine: it is {job.state}; {advice}")
    if node >= len(names):
        raise RequestError(f"{job.id} has {len(names)} node(s), numbered from 0")
    instance = here.get(names[node])
    if instance is None or not instance.usable:
        how = _GOING.get(instance.state, "is gone") if instance else "is gone"
        raise WrongState(f"the machine of node {node} {how}; try again when the job has another")
    if instance.report_sequence < 0:
        raise WrongState(f"the machine of node {node} is still booting; try again shortly")
    return instance


def name_gateways(parts: Parts, machine: Machine, gateways: Sequence[str]) -> None:
    """Tells the machine where to dial."""
    mailbox, wanted = _mailbox(parts, machine), visits.Gateways(addresses=tuple(gateways))
    stored = None
    with suppress(BadRecord):
        stored = mailbox.get(visits.GATEWAYS, visits.Gateways)
    if stored != wanted:
        mailbox.put(visits.GATEWAYS, wanted)


def issue_ticket(parts: Parts, entry: Entry, public_key: str, gateways: Sequence[str]) -> Granted:
    machine = Machine(entry.job, entry.instance)
    issued_at = parts.clock()  # before anything slow, in which the user might be removed
    name_gateways(parts, machine, gateways)
    _announce(parts, entry)
    expires_at = parts.clock() + TICKET_S
    ticket = tickets.Ticket(
        machine=machine,
        user=entry.user,
        visitor_key=public_key,
        expires_at=expires_at,
        issued_at=issued_at,
    )
    return Granted(
        tickets.issue(ticket, tickets.ticket_key(parts.builder.secrets_key)),
        expires_at,
        tickets.instance_key(parts.builder.machine_key(*machine), entry.instance).public,
    )


def order(parts: Parts, entry: Entry, command: Sequence[str], nonce: str) -> str:
    """Returns the run's id. The order is withdrawn if its event cannot be recorded."""
    mailbox, now = _mailbox(parts, Machine(entry.job, entry.instance)), parts.clock()
    run = f"{entry.instance}.{nonce}"
    mailbox.put(visits.pulse_name(run), visits.Pulse(read=0, until=now + PULSE_S))
    # First, because the agent looks for orders when it hears of the visit.
    mailbox.put(visits.ORDERS + run, visits.Order(command=tuple(command), expires_at=now + ORDER_S))
    try:
        _announce(parts, entry)
    except Exception:
        mailbox.delete(visits.ORDERS + run, visits.pulse_name(run))
        raise
    return run


class BucketRun:
    """A command that was ordered through the bucket. Every method is safe to repeat."""

    def __init__(self, parts: Parts, jobs: Sequence[Job], run: str) -> None:
        """`jobs` are those that the caller has named: one, or a service's members."""
        instance = run.partition(".")[0]
        owner = (split_instance_id(instance) or [""])[0]
        if (job := next((job for job in jobs if job.id == owner), None)) is None:
            raise NotFound(f"{run} is no command of {jobs[0].id}")
        self._now = parts.clock()
        self._run = run
        self._instance = job.instance(instance)
        self._mailbox = _mailbox(parts, Machine(job.id, instance))

    def pulse(self, read: int) -> None:
        self._demand_machine()
        pulse = visits.Pulse(read=read, until=self._now + PULSE_S)
        self._mailbox.put(visits.pulse_name(self._run), pulse)

    def feed(self, number: int, data: bytes) -> None:
        self._demand_machine()
        self._mailbox.put(visits.input_name(self._run, number), visits.Input(data=data))
        if number >= visits.WINDOW:
            self._mailbox.delete(visits.input_name(self._run, number - visits.WINDOW))

    def take(self, number: int) -> visits.Output | None:
        piece = self._mailbox.get(visits.output_name(self._run, number), visits.Output)
        if piece is None:
            self._demand_machine()
        elif number:
            self._mailbox.delete(visits.output_name(self._run, number - 1))
        return piece

    def end(self) -> None:
        left = self._mailbox.names(visits.run_prefix(self._run))
        self._mailbox.delete(visits.ORDERS + self._run, *left)

    def _demand_machine(self) -> None:
        if self._instance is None or self._instance.written_off:
            raise WrongState("the machine was evicted or removed, so this visit has ended")


def _mailbox(parts: Parts, machine: Machine) -> visits.Mailbox:
    return visits.Mailbox(parts.bucket, machine, parts.builder.machine_key(*machine))


def _announce(parts: Parts, entry: Entry) -> None:
    visit = Visit(
        instance=entry.instance,
        kind="visit",
        message=f"{entry.user} {entry.deed}",
        until=parts.clock() + REACHABLE_S,
    )
    parts.reconciler.tell(entry.job, visit)
