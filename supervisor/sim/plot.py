"""One run's timeline over spot availability, as a standalone SVG."""

from collections import Counter
from collections.abc import Iterator
from html import escape

from supervisor.core.spec import Market
from supervisor.sim.world import Run, World

WIDTH, LEFT, RIGHT, TOP, LANE, CURVE = 1000, 170, 30, 70, 30, 140
AVAILABLE, WASTED, INK = "#d5ead9", "#9aa0a6", "#202124"
WORK: dict[Market, str] = {"spot": "#1b7f4b", "flex": "#2563b8", "on-demand": "#c8641b"}


def timeline(world: World, run: Run, policy: str) -> str:
    return "\n".join(_Plot(world, run).lines(policy)) + "\n"


class _Plot:
    def __init__(self, world: World, run: Run) -> None:
        self.world, self.run = world, run
        self.span_s = max(world.deadline_s or 1, run.finish_s - run.start_s)
        # Spot has a lane for each trace, and every other market has one.
        has_flex = any(lease.market == "flex" for lease in run.instances)
        self.others: list[Market] = ["flex", "on-demand"] if has_flex else ["on-demand"]
        self.bottom = TOP + (len(world.traces) + len(self.others)) * LANE + 20 + CURVE

    def lines(self, policy: str) -> Iterator[str]:
        run, height = self.run, self.bottom + 45
        hours = (run.finish_s - run.start_s) / 3600
        ending = f"the {run.unfinished} ran out" if run.unfinished else "finished"
        title = f"{policy}: ${run.cost:,.2f}, {ending} after {hours:.3g} h"
        yield (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img" '
            f'font-family="sans-serif" font-size="12" fill="{INK}"><title>{escape(title)}</title>'
        )
        yield f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
        yield f'<text x="{LEFT}" y="24" font-size="16">{escape(title)}</text>'
        legend = {
            "spot available": AVAILABLE,
            "work on spot": WORK["spot"],
            **{f"work on {market}": WORK[market] for market in self.others},
            "billed, no work kept": WASTED,
        }
        for index, (label, colour) in enumerate(legend.items()):
            x = LEFT + 170 * index
            yield f'<rect x="{x}" y="40" width="12" height="12" fill="{colour}"/>'
            yield _text(x + 18, 50, label, "start")
        yield from self._lanes()
        yield from self._progress()
        yield from self._axis()
        yield "</svg>"

    def _x(self, moment_s: float) -> float:
        return round(LEFT + (moment_s - self.run.start_s) / self.span_s * (WIDTH - LEFT - RIGHT), 2)

    def _bar(self, lane: int, since_s: float, until_s: float, inset: int, colour: str) -> str:
        x, y = self._x(since_s), TOP + lane * LANE + inset
        size = f'width="{self._x(until_s) - x:.2f}" height="{LANE - 2 * inset}"'
        return f'<rect x="{x}" y="{y}" {size} fill="{colour}"/>'

    def _lanes(self) -> Iterator[str]:
        world, start_s = self.world, self.run.start_s
        names = [*(trace.name[:24] for trace in world.traces), *self.others]
        for lane, name in enumerate(names):
            yield _text(LEFT - 8, TOP + lane * LANE + 19, name, "end")
        for lane, trace in enumerate(world.traces):
            for spell in trace.spells(world.min_nodes, start_s, start_s + self.span_s):
                yield self._bar(lane, *spell, 2, AVAILABLE)
        own_lanes = {market: lane for lane, market in enumerate(self.others, len(world.traces))}
        lanes = [
            (lease, own_lanes.get(lease.market, lease.trace), WORK[lease.market])
            for lease in self.run.instances
        ]
        for lease, lane, _ in lanes:
            yield self._bar(lane, lease.launched_s, lease.ended_s, 8, WASTED)
        for lease, lane, colour in lanes:
            for stretch in lease.work:
                yield self._bar(lane, *stretch, 8, colour)

    def _progress(self) -> Iterator[str]:
        """The work that was kept, beside the straight line to the deadline."""
        world, run, bottom = self.world, self.run, self.bottom
        paces: Counter[tuple[float, float]] = Counter()
        for lease in run.instances:
            paces.update(dict.fromkeys(lease.work, world.pool(lease.trace).speed / world.nodes))
        points, done_s = [f"{LEFT},{bottom}"], 0.0
        for (since_s, until_s), pace in sorted(paces.items()):
            points.append(f"{self._x(since_s)},{bottom - CURVE * done_s / world.work_s:.2f}")
            done_s += (until_s - since_s) * pace
            points.append(f"{self._x(until_s)},{bottom - CURVE * done_s / world.work_s:.2f}")
        yield f'<polyline points="{" ".join(points)}" fill="none" stroke="{INK}"/>'
        yield _text(LEFT - 8, bottom - CURVE / 2, "work done", "end")
        if world.deadline_s is None:
            return
        x = self._x(run.start_s + world.deadline_s)
        yield (
            f'<path d="M{LEFT},{bottom} L{x},{bottom - CURVE} M{x},{TOP} V{bottom}" fill="none" '
            f'stroke="{WASTED}" stroke-dasharray="4"/>'
        )
        yield _text(x, TOP - 6, "deadline", "end")

    def _axis(self) -> Iterator[str]:
        yield f'<path d="M{LEFT},{self.bottom} H{WIDTH - RIGHT}" stroke="{INK}"/>'
        for tick in range(7):
            after_s = self.span_s * tick / 6
            x = self._x(self.run.start_s + after_s)
            yield _text(x, self.bottom + 18, f"{after_s / 3600:.3g} h", "middle")


def _text(x: float, y: float, text: str, anchor: str) -> str:
    printable = "".join(filter(str.isprintable, text))
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable)}</text>'
