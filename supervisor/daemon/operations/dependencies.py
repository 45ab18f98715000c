"""The other jobs that a job file names, under `after` and in `job://` mounts."""

from supervisor.daemon.errors import NotFound, RequestError
from supervisor.daemon.operations import commands
from supervisor.daemon.operations.commands import Target
from supervisor.daemon.state.records import family_of
from supervisor.files.job import JobFile


def resolve(
    parts: commands.Parts, file: JobFile, user: str, target: Target | None = None
) -> JobFile:
    """The same file with ids for names, and every mounted job under `after`.

    `user` owns the job. `target` is one that the file is to revise, on which others may depend.
    """
    mounts = file.job_mounts()
    named = dict.fromkeys([*file.after, *(source.job for source in mounts.values())])
    parents = {name: _parent(parts, file, name, user) for name in named}
    sources = dict(file.file_mounts)
    for path, source in mounts.items():
        parent = parents[source.job]
        commands.demand_data(parent.only().job, f"file_mounts {path}")
        sources[path] = f"job://{parent.id}/{source.part}"
    after = tuple(dict.fromkeys(parent.id for parent in parents.values()))
    if target:
        _refuse_cycle(parts, target, after)
    return file.model_copy(update={"after": after, "file_mounts": sources})


def _parent(parts: commands.Parts, file: JobFile, name: str, user: str) -> Target:
    if name == file.name:
        raise RequestError(
            f"{name!r} would wait for itself, which is a cycle; "
            "for an earlier job of that name, give its id"
        )
    try:
        parent = commands.find(parts, name, latest=True, user=user)
    except NotFound:
        raise RequestError(
            f"it is to run after {name!r}, and no job has that id or name; submit that one first"
        ) from None
    if any(job.replica for job in parent.jobs):
        raise RequestError(f"it is to run after {name!r}, which is a service and never succeeds")
    if any(job.removed and job.outcome != "succeeded" for job in parent.jobs):
        raise RequestError(f"it is to run after {name!r}, which was removed before it succeeded")
    return parent


def _refuse_cycle(parts: commands.Parts, target: Target, after: tuple[str, ...]) -> None:
    own = {job.id for job in target.jobs}
    own |= set(map(family_of, own))
    paths = {parent: [parent] for parent in after}
    unvisited = list(after)
    while unvisited:
        path = paths[parent := unvisited.pop()]
        if parent in own:
            raise RequestError(
                f"that would be a cycle: {' waits for '.join([target.id, *path])}; "
                "remove one of them from `after`"
            )
        for job in commands.find(parts, parent).jobs:
            for ancestor in set(job.spec.after) - paths.keys():
                paths[ancestor] = [*path, ancestor]
                unvisited.append(ancestor)
