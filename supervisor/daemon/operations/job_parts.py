"""A job file, taken apart for the core, for the daemon and for the agent."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from providers import base
from supervisor.core.admission.groups import Group
from supervisor.core.spec import Spec
from supervisor.daemon.state.records import Profile, RankBy
from supervisor.files.job import JobFile, is_url, job_source
from supervisor.files.service_section import Service
from workers.storage import protocol


class Uploads(NamedTuple):
    """The SHA-256 of archives that are already in the bucket."""

    workdir: str | None
    mounts: Mapping[str, str]  # by the path on the machine


def archives_of(file: JobFile, uploads: Uploads) -> dict[str, str | None]:
    """By the key of the job file that needs each. None for one that was not sent."""
    wanted = {"workdir": uploads.workdir} if file.workdir else {}
    for path, source in file.file_mounts.items():
        if not is_url(source):
            wanted[f"file_mounts {path}"] = uploads.mounts.get(path)
    return wanted


def group_of(file: JobFile, group_id: str) -> Group:
    return Group(
        id=group_id,
        name=file.name,
        size=file.member_count(),
        market=file.policy.market,
        max_parallel=file.max_parallel,
        on_demand_members=file.on_demand_members,
        is_service=file.service is not None,
    )


def _seconds(span: timedelta | None) -> float | None:
    return None if span is None else span.total_seconds()


def moment_of(deadline: datetime | timedelta, now: float) -> float:
    return (
        deadline.timestamp() if isinstance(deadline, datetime) else now + deadline.total_seconds()
    )


def spec_of(file: JobFile, now: float) -> Spec:
    policy = file.policy
    return Spec(
        min_nodes=file.num_nodes.min,
        max_nodes=file.num_nodes.max,
        market=policy.market,
        page_after_s=policy.page_after.total_seconds(),
        flex_after_s=_seconds(policy.flex_after),
        on_demand_after_s=_seconds(policy.on_demand_after),
        work_s=_seconds(policy.work),
        speeds=file.resources.speeds(),
        deadline_at=None if policy.deadline is None else moment_of(policy.deadline, now),
        budget=policy.budget,
        max_hourly_cost=file.resources.max_hourly_cost,
        max_failures=policy.max_failures,
        retry_exit_codes=policy.retry_on_exit_codes,
        checkpoint_page_after_s=_seconds(file.checkpoint.page_after),
        window_minutes=policy.window_minutes(),
        timezone=policy.timezone,
        priority=policy.priority,
        after=file.after,
        max_runtime_s=_seconds(policy.max_runtime),
        keep_failed_s=policy.keep_failed.total_seconds(),
    )


def profile_of(file: JobFile) -> Profile:
    resources = file.resources
    needs = base.Needs(
        accelerators=tuple(base.Accelerator(a.name, a.count) for a in resources.accelerators),
        instance_types=resources.instance_type,
        cpus=resources.cpus,
        memory_gb=resources.memory,
        disk_gb=resources.disk_size,
        reservation=resources.reservation,
    )
    return Profile(
        needs=needs,
        infra=resources.infra,
        disk_gb=resources.disk_size,
        image_id=resources.image_id,
        container_image=file.container.image if file.container else None,
        min_nodes=file.num_nodes.min,
        max_nodes=file.num_nodes.max,
        keep=file.checkpoint.keep,
        labels=file.labels,
        rank_by=RankBy(**file.rank_by.model_dump()) if file.rank_by else None,
        notify=file.policy.notify,
        page_after_failures=file.policy.page_after_failures,
        workdir=file.workdir,
        reads=tuple(sorted({source.job for source in file.job_mounts().values()})),
    )


def _caching_of(file: JobFile, owner: str) -> protocol.Caching | None:
    if file.cache is False or not file.setup:
        return None
    return protocol.Caching(
        owner=owner, paths=file.cache, swept=tuple(file.sweep), image_id=file.resources.image_id
    )


def _serving_of(service: Service) -> protocol.Serving:
    return protocol.Serving(
        ready=service.ready,
        port=service.port,
        ready_within_s=service.ready_within.total_seconds(),
        unhealthy_after_s=service.unhealthy_after.total_seconds(),
    )


def _mount_of(path: str, source: str, uploads: Uploads) -> protocol.Mount:
    if other := job_source(source):
        return protocol.Mount(path=path, job=other.job, part=other.part)
    if is_url(source):
        return protocol.Mount(path=path, url=source)
    return protocol.Mount(path=path, archive=uploads.mounts[path])


def task_of(
    file: JobFile,
    uploads: Uploads,
    *,
    owner: str,
    heartbeat_s: float,
    boot_limit_s: float,
    on_disk: bool,
) -> protocol.Task:
    """What all members have in common: each has its own id, variables, secrets and index."""
    mounts = tuple(_mount_of(path, source, uploads) for path, source in file.file_mounts.items())
    return protocol.Task(
        job="",
        run=file.run,
        setup=file.setup,
        workdir_archive=uploads.workdir if file.workdir else None,
        mounts=mounts,
        container=protocol.Container(**file.container.model_dump()) if file.container else None,
        cache=_caching_of(file, owner),
        serving=_serving_of(file.service) if file.service else None,
        array_size=file.member_count() if file.is_group else None,
        stall_after_s=_seconds(file.policy.stall_after),
        keep_failed_s=file.policy.keep_failed.total_seconds(),
        checkpoint_format=file.checkpoint.format,
        checkpoint_dir=file.checkpoint.dir,
        save_signal=file.checkpoint.signal,
        heartbeat_s=heartbeat_s,
        waiting_poll_s=0.1 if on_disk else 0.25,
        running_poll_s=min(0.25 if on_disk else 2, heartbeat_s),
        # A gang's survivors must outwait the boot of the node that they are waiting for.
        idle_limit_s=max(1800, boot_limit_s * (file.num_nodes.max > 1)),
    )
