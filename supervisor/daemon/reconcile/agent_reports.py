"""Turns what agents store into observations, on the controller's clock."""

import msgspec
import structlog

from supervisor.core.observations import Noticed, Reported
from supervisor.core.state import Checkpoint, Exit, Startup, split_instance_id
from workers.storage import metrics, protocol
from workers.storage.bucket import Bucket, Entry, TooLarge

TRUSTED_SKEW_S = 5  # buckets stamp objects to the second, and an upload takes time
MAX_TEXT = 2000
MAX_NOTES = 50
MAX_FETCHES = 10
MAX_SECONDS = 1e10  # as a date, the year 2286
MAX_COUNT = 2**53

log = structlog.get_logger()


def read_report(bucket: Bucket, entry: Entry, instance: str) -> Reported | None:
    """None when the object is gone. Raises BadRecord for anything but that instance's report."""
    try:
        data = bucket.get(entry.key, protocol.MAX_REPORT_BYTES)
    except TooLarge as error:
        raise protocol.BadRecord(str(error)) from error
    if data is None:
        return None
    report = protocol.decode(data, protocol.Report)
    parts = split_instance_id(instance)
    if parts is None or (report.job, report.instance) != (parts[0], instance):
        raise protocol.BadRecord("it is not from the instance that its key names")
    skew_s = entry.modified_at - report.sent_at
    seen = _observation(report, skew_s if abs(skew_s) > TRUSTED_SKEW_S else 0)
    # One that overflows would fail each decision for its job, and so keep its machine for ever.
    if not _is_in_range(msgspec.to_builtins(msgspec.structs.replace(seen, metrics={}))):
        raise protocol.BadRecord("it holds a time or a count that is out of range")
    return seen


def _is_in_range(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_in_range, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_in_range, value))
    if isinstance(value, float):
        return abs(value) <= MAX_SECONDS
    return not isinstance(value, int) or abs(value) <= MAX_COUNT


def last_report(bucket: Bucket, instance: str) -> Reported | None:
    """Raises BucketError: without a machine's last word, nothing may be concluded from its end."""
    entry = bucket.stat(protocol.heartbeat_key(instance))
    try:
        return None if entry is None else read_report(bucket, entry, instance)
    except protocol.BadRecord as error:
        log.warning("unreadable heartbeat", instance=instance, error=str(error))
        return None


def checkpoint_of(commit: protocol.Commit, skew_s: float = 0) -> Checkpoint:
    return Checkpoint(
        attempt=commit.attempt,
        sequence=commit.sequence,
        name=commit.name[:MAX_TEXT],
        size_bytes=max(commit.size_bytes, 0),
        saved_at=commit.saved_at + skew_s,
        committed_at=commit.committed_at + skew_s,
        progress=None if commit.progress is None else min(max(commit.progress, 0), 1),
    )


def _startup(times: protocol.Startup, skew_s: float) -> Startup:
    fetches = list(times.fetches_s.items())[:MAX_FETCHES]
    return Startup(
        began_at=times.began_at + skew_s,
        fetch_s=max(times.fetch_s, 0),
        setup_s=max(times.setup_s, 0),
        fetches_s={name[:40]: max(duration_s, 0) for name, duration_s in fetches},
        cache_bytes=max(times.cache_bytes, 0),
    )


def _observation(report: protocol.Report, skew_s: float) -> Reported:
    def when(moment: float | None) -> float | None:
        return None if moment is None else moment + skew_s

    notice = ending = None
    if report.notice:
        deadline = when(report.notice.deadline)
        notice = Noticed(
            instance=report.instance,
            kind=report.notice.kind,
            deadline=deadline,
            planned=report.notice.planned,
        )
    if report.exit:
        ending = Exit(
            kind=report.exit.kind,
            at=report.exit.at + skew_s,
            code=report.exit.code,
            detail=report.exit.detail[-MAX_TEXT:],
            asked_at=when(report.exit.asked_at),
            machine_fault=report.machine_fault and report.machine_fault[:MAX_TEXT],
        )
    return Reported(
        instance=report.instance,
        sequence=report.sequence,
        sent_at=when(report.sent_at),
        address=report.address[:255],
        ready_at=when(report.ready_at),
        startup=_startup(report.startup, skew_s) if report.startup else None,
        setup_error=report.setup_error and report.setup_error[:MAX_TEXT],
        unfit=report.unfit and report.unfit[:MAX_TEXT],
        notice=notice,
        leaving=report.leaving and report.leaving[:MAX_TEXT],
        shutting_down=report.shutting_down,
        rebooting=report.rebooting,
        attempt=report.attempt,
        restored=checkpoint_of(report.restored, skew_s) if report.restored else None,
        started_at=when(report.started_at),
        serving_at=when(report.serving_at),
        exit=ending,
        commit=checkpoint_of(report.commit, skew_s) if report.commit else None,
        metrics=metrics.presentable(report.metrics),
        troubles={kind: detail[:MAX_TEXT] for kind, detail in report.troubles.items()},
        notes=tuple(
            (note.number, note.kind[:40], note.message[:MAX_TEXT])
            for note in report.notes[-MAX_NOTES:]
        ),
    )
