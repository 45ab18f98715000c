// A job's history, newest first, a page at a time. A run of checkpoints is one line that opens.

import { h } from "./dom.js";
import { clock, count, inOwnZone, seconds, uncoloured } from "./format.js";
import { empty } from "./parts.js";
import { refined } from "./route.js";

const PAGE_LINES = 100;
const FOLDED_FROM = 3;

/** `before` is the time of the previous page's last line, so new events shift no older page. */
export function eventList(events, before) {
  if (!events.length) return empty("No events yet");
  const all = folded(events.filter((event) => !before || event.at < before)).reverse();
  // One decision may log several events, which stay together.
  const lastAt = all[PAGE_LINES - 1]?.[0].at;
  const lines = all.filter((run, place) => place < PAGE_LINES || run.at(-1).at >= lastAt);
  const older = lines.length < all.length && lines.at(-1)[0].at;
  const link = (label, at) => h("a.button", { key: label, href: refined({ before: at }) }, label);
  const cut = !older && events[0].kind !== "submitted";
  return [
    h(
      "ol.events",
      { key: before ?? "", tabindex: 0, "aria-label": "Newest first" },
      lines.map((run) => (run.length > 1 ? checkpoints(run) : line(run[0]))),
      cut && h("li.muted", "Earlier events are no longer kept."),
    ),
    (before || older) &&
      h(
        "nav.pager",
        { "aria-label": "Pages of events" },
        before && link("Newest", ""),
        older && link("Older", older),
      ),
  ];
}

/** Lists of events, oldest first: one event, or checkpoints with nothing between them. */
function folded(events) {
  const runs = [];
  for (const event of events) {
    const run = runs.at(-1);
    if (event.kind === "checkpoint" && run?.[0].kind === "checkpoint") run.push(event);
    else runs.push([event]);
  }
  return runs.flatMap((run) => (run.length < FOLDED_FROM ? run.map((event) => [event]) : [run]));
}

const stamp = (at) => h("time", { datetime: at, title: at }, clock(seconds(at)));

function line({ at, kind, message }) {
  const text = h("span", inOwnZone(uncoloured(message)));
  return h("li", { key: `${at} ${message}`, "data-kind": kind }, stamp(at), text);
}

function checkpoints(run) {
  const { at, message } = run.at(-1);
  const summary = h("summary", `${count(run.length)} checkpoints; the last ${message}`);
  const details = h("details", summary, h("ol", run.map(line).reverse()));
  return h("li", { key: run[0].at, "data-kind": "checkpoint" }, stamp(at), details);
}
