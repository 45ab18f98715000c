"""Submitting jobs and steering them."""

from fastapi import APIRouter, Request

from supervisor.api import bodies, schemas, views
from supervisor.api.common import TheCaller, TheContext, TheIndex, TheTarget
from supervisor.api.job_index import JobIndex
from supervisor.api.spool import Spool
from supervisor.api.threads import asks_a_cloud, in_bulk, uploading
from supervisor.daemon.context import Context
from supervisor.daemon.operations import changes, commands, planning, submission
from supervisor.daemon.upkeep import archives
from supervisor.files.job import JobFile

router = APIRouter()

_BINARY = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


@router.put("/archives/{sha256}", status_code=204, openapi_extra={"requestBody": _BINARY})
async def upload_archive(context: TheContext, sha256: schemas.Sha256, request: Request) -> None:
    """Store a workdir, a mount or a checkpoint, as a tar.gz, under its SHA-256."""
    spool: Spool = request.app.state.spool
    size_bytes = int(request.headers.get("content-length", 0))
    async with spool.receive(request.stream(), size_bytes, sha256) as path:
        await uploading(archives.store)(context, sha256, path)


@router.post("/plans")
@asks_a_cloud
def plan_job(context: TheContext, body: bodies.PlanRequest) -> schemas.PlanView:
    """Where the job would run, and the request that would be sent. Launches nothing."""
    plan = planning.plan(context, body.job)
    pools = [
        schemas.RankedPool(
            pool=choice.offer.pool,
            market=choice.market,
            price=choice.price,
            expected_cost=choice.cost,
            priced_at=choice.offer.priced_at,
            demoted=choice.demoted,
        )
        for choice in plan.choices
    ]
    return schemas.PlanView(
        job_count=body.job.member_count(),
        pools=pools,
        left_out=plan.left_out,
        warnings=plan.warnings,
        request=planning.first_request(context, body.job, plan.choices[0], plan.run_s),
    )


@router.post("/jobs", status_code=201)
async def submit_job(
    context: TheContext, caller: TheCaller, body: bodies.SubmitRequest
) -> bodies.Submitted:
    threads = in_bulk if body.job.member_count() > 1 or body.start_from else asks_a_cloud
    return await threads(_submit)(context, caller.name, body)


def _submit(context: Context, user: str, body: bodies.SubmitRequest) -> bodies.Submitted:
    with submission.claim(context, body.job, user, body.key) as (family, is_taken):
        if is_taken:
            group = commands.find(context, family).group
            count = group.size if group else 1
            return bodies.Submitted(id=family, job_count=count, warnings=[], repeated=True)
        warnings = planning.plan(context, body.job).warnings + _unheard(context, body.job)
        start = body.start_from.source() if body.start_from else None
        family = submission.submit(
            context, body.job, body.secrets, body.uploads, family, user=user, start=start
        )
    return bodies.Submitted(id=family, job_count=body.job.member_count(), warnings=warnings)


@router.post("/jobs/{job}/cancel")
def cancel_job(context: TheContext, index: TheIndex, target: TheTarget) -> schemas.JobView:
    commands.cancel(context, target)
    return _fresh(context, index, target.id)


@router.post("/jobs/{job}/resume")
@asks_a_cloud
def resume_job(
    context: TheContext,
    index: TheIndex,
    target: TheTarget,
    body: bodies.ResumeRequest | None = None,
) -> bodies.Changed:
    """Continue an ended job, or a group's unfinished members, perhaps with new code."""
    body = body or bodies.ResumeRequest.model_validate({})
    warnings = changes.resume(
        context, target, body.budget, new=body.new_file, envs=body.envs, at=body.at, key=body.key
    )
    return bodies.Changed(**dict(_fresh(context, index, target.id)), warnings=warnings)


@router.post("/jobs/{job}/update")
@asks_a_cloud
def update_job(
    context: TheContext, index: TheIndex, target: TheTarget, body: bodies.UpdateRequest
) -> bodies.Changed:
    """Change a live job's policy now, or its code at its next checkpoint."""
    if new := body.new_file:
        warnings = changes.update_code(context, target, new, body.key)
    else:
        warnings = changes.update_policy(context, target, body.amendment(context.clock()))
    return bodies.Changed(**dict(_fresh(context, index, target.id)), warnings=warnings)


@router.post("/jobs/{job}/evict")
def evict_job(
    context: TheContext,
    index: TheIndex,
    target: TheTarget,
    body: bodies.EvictRequest | None = None,
) -> schemas.JobView:
    """A drill: take one of the job's machines away, as the cloud would."""
    drill = body or bodies.EvictRequest.model_validate({})
    commands.evict(context, target, drill.notice_s, drill.node)
    return _fresh(context, index, target.id)


@router.delete("/jobs/{job}", status_code=204)
@in_bulk
def remove_job(context: TheContext, target: TheTarget) -> None:
    """Delete an ended job's checkpoints, logs and outputs."""
    commands.remove(context, target)


def _unheard(context: Context, file: JobFile) -> list[str]:
    if not file.policy.notify or any(
        getattr(t, "takes_notices", False) for t in context.config.alerts
    ):
        return []
    return ["policy.notify reaches nobody: the configuration has no webhook or Slack target for it"]


def _fresh(context: Context, index: JobIndex, job: str) -> schemas.JobView:
    return views.target_view(context, commands.find(context, job), index)
