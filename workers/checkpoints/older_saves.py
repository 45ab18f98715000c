"""The one thing that a checkpoint may leave behind: older saves of a series."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from posixpath import basename

from workers.checkpoints.activity import Activity, Order
from workers.checkpoints.names import counts_saves, has_step, numbered_save, series_of
from workers.checkpoints.pointers import Pointers
from workers.checkpoints.tree import Tree, ancestors, by_owner, without

# For saves that are not self-contained. A trainer's top few always fit.
MOST_SAVES = 50
MOST_BYTES = 20 << 30
FEWEST_SAVES = 5


def older_sealed(orders: Mapping[str, Order]) -> set[str]:
    """Of self-contained folders, all but the newest of each series."""
    series = _by_series({path: at for path, at in orders.items() if has_step(basename(path))})
    return {path for saves in series for path in saves[1:]}


def later_than(save: str, tree: Tree) -> list[str]:
    """The saves of its series that have a higher step."""
    own = series_of(save)
    if not counts_saves(basename(save)):
        return []
    series = (path for path in tree if series_of(path).pattern == own.pattern)
    return sorted(path for path in series if series_of(path).numbers > own.numbers)


def past_the_limit(activity: Activity, tree: Tree) -> set[str]:
    """Of other saves, those past the count or the size. Each has been in a checkpoint before."""
    saves = {numbered_save(path) for path in tree if series_of(path).is_step}
    trees = by_owner(tree, (save for save in saves if save and counts_saves(basename(save))))
    orders = {
        save: max(activity.changes[path].order for path in paths)
        for save, own in trees.items()
        if (paths := own.keys() & activity.changes.keys())
    }
    older = set()
    for series in _by_series(orders):
        total_bytes = 0
        for count, save in enumerate(series, 1):
            total_bytes += sum(found.size_bytes for found in trees[save].values())
            is_over = count > MOST_SAVES or (count > FEWEST_SAVES and total_bytes > MOST_BYTES)
            if is_over and activity.pending.isdisjoint(trees[save]):
                older.add(save)
    return older


def unless_named(pointers: Pointers, tree: Tree, older: Iterable[str]) -> set[str]:
    """What stays behind once all that is named has been taken, with all that it names in turn."""
    left = set(older)
    targets = pointers.targets(tree, left)
    while named := {
        save
        for pointer, saves in targets.items()
        if left.isdisjoint(ancestors(pointer))
        for save in saves & left
    }:
        left -= named
    return left


def with_links(pointers: Pointers, tree: Tree, members: Iterable[str], saves: set[str]) -> Tree:
    """For a named format: the members, the links to them, and what they themselves link to."""
    wanted = set(members)
    links = {p: pointers.link_target(p, at) for p, at in tree.items() if at.kind == "link"}
    wanted.update(path for path, target in links.items() if target in wanted)
    while reached := {
        next((save for save in ancestors(target) if save in saves), target)
        for path, target in links.items()
        if target in tree and wanted.isdisjoint(ancestors(target)) and wanted & set(ancestors(path))
    }:
        wanted |= reached
    rest = without(tree, wanted)
    return {path: found for path, found in tree.items() if path not in rest}


def _by_series(orders: Mapping[str, Order]) -> list[list[str]]:
    """Newest first."""
    series = defaultdict(list)
    for path in sorted(orders, key=lambda p: (orders[p], series_of(p).numbers), reverse=True):
        series[series_of(path).pattern].append(path)
    return list(series.values())
