"""An instance is a Slurm job of one node, submitted by the user who runs the daemon."""

import re
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Self

from providers.base import (
    KEY_PLACEHOLDER,
    Check,
    Guest,
    Machine,
    Needs,
    Offer,
    Order,
    OutcomeUnknown,
    Pool,
    Provider,
    ProviderError,
    Request,
    Traits,
    Unsupported,
)
from providers.memo import Memo
from providers.slurm import jobs, submission
from providers.slurm.checks import all_checks
from providers.slurm.cluster import Cluster
from providers.slurm.commands import Commands
from providers.slurm.errors import presentable
from providers.slurm.settings import REGION, Settings, SlurmPool

BOOT_S = 30
CONFIG_MAX_AGE_S = 900


class Adapter(Provider):
    name = "slurm"
    traits = Traits(starts_as_command=True, has_launch_tokens=False)
    listing_lag_s = 60  # a busy controller may take in a job after sbatch has given up
    poll_s = 30  # it serves the whole cluster, and agents report what is urgent

    def __init__(self, settings: Settings, deployment: str) -> None:
        self._settings = settings
        self._deployment = deployment
        self._commands = Commands(settings.bin)
        self._clusters: Memo[Cluster] = Memo(CONFIG_MAX_AGE_S, lambda _: nullcontext())

    @classmethod
    def open(cls, settings: Settings, deployment: str) -> Self:
        return cls(settings, deployment)

    def regions(self) -> list[str]:
        return [REGION]

    def offers(self, region: str, needs: Needs) -> list[Offer]:
        return [self._offer(entry) for entry in self._settings.pools if entry.fits(needs)]

    def guest(self, pool: Pool, instance: str) -> Guest:
        entry = self._entry(pool)
        limit_s = entry.time_limit.total_seconds()
        lead_s = min(self._settings.time_limit_notice.total_seconds(), limit_s / 2)
        seconds = {
            "limit_s": limit_s,
            "lead_s": lead_s,
            "notice_s": self._cluster().notice_s(entry.terms("spot")),
            "stop_s": self._cluster().stop_s,
        }
        settings = {name: str(value) for name, value in seconds.items()}
        return Guest(cloud="slurm", metadata_url="", settings=settings)

    def plan(self, order: Order) -> Request:
        entry = self._entry(order.pool)
        if order.market not in entry.markets:
            raise Unsupported(f"the pool {order.pool.id} is not sold as {order.market}")
        return {
            "job_name": jobs.name_for(self._deployment, order),
            "options": submission.options(self._settings, entry, order.market),
            "variables": submission.variables(self._settings, self._cluster().stop_s),
            "boot_script": order.boot_script,
        }

    def launch(self, pool: Pool, request: Request, job_key: str) -> Machine:
        name, sent_at = request["job_name"], time.time()
        boot_script = request["boot_script"].replace(KEY_PLACEHOLDER, job_key)
        script = submission.batch_script({**request["variables"], "boot_script": boot_script})
        options = (*request["options"], f"--job-name={name}")
        answer = self._commands.run("sbatch", *options, script=script, secret=job_key)
        # Some sites' wrappers print more, and some drop --parsable.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", answer, re.MULTILINE)
        if not ids:
            said = presentable(answer.replace(job_key, "***"))
            raise OutcomeUnknown(f"sbatch named no job: {said!r}")
        with suppress(ProviderError):  # the job exists, and the next listing will describe it
            for job in self._jobs():
                if job.id == ids[-1] and job.machine.state in ("queued", "alive"):
                    return job.machine
        return jobs.as_submitted(name, ids[-1], sent_at)

    def machines(self, region: str) -> list[Machine]:
        return [job.machine for job in self._jobs()]

    def terminate(self, pool: Pool, instance: str, *, abrupt: bool = False) -> bool:
        found = [job for job in self._jobs() if job.machine.instance == instance]
        left = [job for job in found if job.machine.state != "gone"]
        for job in left:
            if abrupt and job.state == "RUNNING":
                # Not SIGKILL, which would leave the instance's folder on the node.
                with suppress(ProviderError):
                    self._commands.run("scancel", "--quiet", "--batch", "--signal=USR1", job.id)
            if job.state != "COMPLETING":
                self._commands.run("scancel", "--quiet", job.id)
        return bool(found) and not left

    def checks(self) -> list[Check]:
        return all_checks(self._settings, self._commands, self._deployment)

    def reaches_bucket(self, url: str) -> bool:
        """By its path as written, since that is what a node is told."""
        return any(Path(url).is_relative_to(folder) for folder in self._settings.shared)

    def _offer(self, entry: SlurmPool) -> Offer:
        terms = entry.terms("spot")
        return Offer(
            pool=entry.pool,
            spot_price=terms.price,
            on_demand_price=entry.terms("on-demand").price if entry.on_demand else None,
            priced_at=time.time(),
            notice_s=self._cluster().notice_s(terms),
            boot_s=BOOT_S,
            accelerator=entry.accelerator,
            cpus=entry.cpus or 0,
            memory_gb=entry.memory or 0,
            quota_family=terms.qos or terms.partition,
            queue_patience_s=entry.queue_patience.total_seconds(),
        )

    def _entry(self, pool: Pool) -> SlurmPool:
        for entry in self._settings.pools:
            if entry.pool == pool:
                return entry
        raise Unsupported(f"the pool {pool.id} is not under providers.slurm.pools")

    def _cluster(self) -> Cluster:
        return self._clusters.get(REGION, "config", lambda: Cluster.look_up(self._commands)).value

    def _jobs(self) -> list[jobs.Job]:
        return jobs.list_jobs(self._commands, self._deployment)
