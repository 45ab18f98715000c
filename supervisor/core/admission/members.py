"""A service's members as its admission counts them: by their rulings, then by their records."""

from collections.abc import Iterable
from typing import NamedTuple

from supervisor.core.admission.grants import Admission, Ruling
from supervisor.core.admission.replicas import Replica, ReplicaState
from supervisor.core.observations import Grant
from supervisor.core.replica_state import Ending, Posting, ReplicaRun, ServiceStatus
from supervisor.core.state import Job


class Member(NamedTuple):
    id: str
    job: Job | None  # None until it is recorded
    ruling: Ruling | None  # the newest

    @property
    def is_told(self) -> bool:
        """Only then may it get another ruling, so that no ruling hides one that is on its way."""
        return self.job is not None and (self.ruling.number if self.ruling else 0) <= (
            self.job.grant_number
        )

    @property
    def grant(self) -> Grant | None:
        return self.ruling if isinstance(self.ruling, Grant) else None

    @property
    def posting(self) -> Posting | None:
        return self.grant.posting if self.grant else None

    @property
    def run(self) -> ReplicaRun:
        """How its posting has gone, as far as its record shows."""
        run = self.job.replica if self.job else None
        if run and run.posting and self.posting and run.posting.number == self.posting.number:
            return run
        return ReplicaRun()

    @property
    def ending(self) -> Ending | None:
        return self.run.ending

    @property
    def is_free(self) -> bool:
        job = self.job
        if job is None or self.grant or not self.is_told:
            return False
        return not (job.outcome or job.instances or job.attempt)

    def replica(self) -> Replica | None:
        """For the placement policy. None unless it has a posting that goes on."""
        grant, posting, run, job = self.grant, self.posting, self.run, self.job
        if grant is None or posting is None or run.ending:
            return None
        machine = job.instance(run.instance) if job else None
        state: ReplicaState
        if machine is None:
            refused = job and run.posting and job.drought.refused_since is not None
            state = "refused" if refused else "asking"
            return Replica(
                id=self.id, market=grant.market, pools=posting.pools, state=state, since=posting.at
            )
        if not machine.usable and machine.state != "leaving":
            return None  # it is dead, and its record will soon say so
        return Replica(
            id=self.id,
            market=grant.market,
            pools=(machine.offer.pool,),
            state="booting" if run.serving_at is None else "ready",
            since=machine.launched_at or posting.at,
            ready_at=run.first_served_at,
            leaves_at=machine.dies_at,
        )


def members_of(admission: Admission, jobs: Iterable[Job]) -> list[Member]:
    """In order."""
    recorded = {job.id: job for job in jobs}
    ids = sorted(recorded.keys() | admission.rulings.keys(), key=lambda id: (len(id), id))
    return [Member(id, recorded.get(id), admission.rulings.get(id)) for id in ids]


def is_ready(job: Job) -> bool:
    return job.replica is not None and job.replica.serving_at is not None


def status_of(jobs: Iterable[Job]) -> ServiceStatus | None:
    statuses = (job.service for job in jobs if job.service)
    return max(statuses, key=lambda status: status.number, default=None)


def bearer_of(jobs: Iterable[Job]) -> Job | None:
    """The live member that is to hear the service's status: the one that has the newest."""
    live = (job for job in jobs if job.outcome is None)
    return max(live, key=lambda job: job.service.number if job.service else -1, default=None)
