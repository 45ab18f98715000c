"""Which checkpoint to try after the trainer has crashed while loading one.

The newest may be torn in a way that no check shows, so the retry takes the one before. The cause
may as well be a typo, so the newest is kept, and is used again if the older one crashes too.
"""

from typing import Literal, NamedTuple

from workers.storage.checkpoints.records import Manifest, Serial
from workers.storage.checkpoints.store import CheckpointStore
from workers.storage.protocol import Rewind


class Choice(NamedTuple):
    instead: Serial | None = None  # to be taken for the newest
    skipped: Serial | None = None
    message: str = ""


def choose(
    store: CheckpointStore,
    attempt: int,
    after_early_crash: Literal["retry", "resume"] | None,
    rewind: Rewind | None,
) -> Choice:
    """It reads only what earlier attempts wrote, so all nodes choose alike."""
    _, _, skipped = history = store.history()
    if rewind and all(
        serial.attempt < rewind.first_attempt for serial in history.current + skipped
    ):
        return Choice()  # the user has chosen
    if not history.current or not (after_early_crash or skipped):
        return Choice()
    earlier = [start for number, start in store.starts().items() if number < attempt]
    saves = list(store.saves(history.current).values())
    if not earlier or not saves or (earlier[-1].origin or earlier[-1].base) != saves[-1].origin:
        return Choice()  # it has saved since, so it did load
    last = earlier[-1]
    if last.skipped and last.skipped in skipped:
        return _back_to(store, last.skipped) if after_early_crash else Choice(None, last.skipped)
    is_first_load = all((start.origin or start.base) != saves[-1].origin for start in earlier[:-1])
    if after_early_crash == "retry" and is_first_load and len(saves) > 1:
        return _before(*saves[-2:])
    return Choice()


def _before(other: Manifest, suspect: Manifest) -> Choice:
    if suspect.is_proven or suspect.resumable > other.resumable:
        return Choice()
    older, newest = other.serial, suspect.serial
    message = (
        f"the command crashed as it started from {suspect.commit.name} ({newest}), which cannot be "
        f"proved whole. This attempt takes {other.commit.name} ({older}); {newest} is kept"
    )
    return Choice(older, newest, message)


def _back_to(store: CheckpointStore, skipped: Serial) -> Choice:
    manifest = store.saves([skipped]).get(skipped)
    if not manifest:
        return Choice()
    message = (
        "the command crashed on the older checkpoint too, so the fault is probably not in them. "
        f"This attempt takes {manifest.commit.name} ({skipped}) again"
    )
    return Choice(skipped, None, message)
