// A job's life on one axis, with a lane for each pool and market that it has used.

import { h } from "./dom.js";
import { NONE, clock, dayAndMinute, duration, endOf, plural, seconds } from "./format.js";
import { badge, empty, legend, table } from "./parts.js";

const AXIS_MARKS = [0, 0.25, 0.5, 0.75, 1];
const SLOTS = 120; // marks closer than one of these are drawn as one
const LISTED_ATTEMPTS = 20;
const MARKS = { checkpoint: "checkpoint", notice: "notice", lost: "death" };
const LEGEND = {
  overhead: "Booting, restoring or idle",
  spot: "Work on spot",
  flex: "Work on flex",
  "on-demand": "Work on-demand",
  unsaved: "Not saved yet",
  saving: "Saving on request",
  wasted: "Lost work",
  checkpoint: "Checkpoint",
  notice: "Notice",
  death: "No warning",
};

const laneOf = ({ pool, market }) => `${pool} ${market}`;

export function timeline(job, machines, events) {
  const launched = machines.filter((machine) => machine.launched_at);
  const lanes = new Map([...launched, ...job.attempts].map((use) => [laneOf(use), use]));
  if (!lanes.size) return empty("No machine yet", "Attempts appear here by pool and market.");

  const start = seconds(job.submitted_at);
  const end = Math.max(endOf(job), ...launched.map(endOf), start + 1);
  const scale = (moment) => Math.min(Math.max((moment - start) / (end - start), 0), 1);
  const byId = new Map(machines.map((machine) => [machine.id, machine]));
  const marked = events
    .filter((event) => Object.hasOwn(MARKS, event.kind) && byId.has(event.instance))
    .map((event) => {
      const machine = byId.get(event.instance);
      // A death is drawn where it happened, not where it was found out.
      const at = (event.kind === "lost" && machine.ended_at) || event.at;
      return { ...event, at, pool: machine.pool, market: machine.market };
    });

  const rows = [...lanes].map(([key, { pool, market }]) => {
    const here = (use) => laneOf(use) === key;
    const spans = [
      ...launched.filter(here).map(machineSpan),
      ...job.attempts.filter(here).flatMap(job.replica_state ? servingSpans : attemptSpans),
    ];
    const track = h(
      "div.track",
      spans.map((span) => bar(span, scale)),
      marks(marked.filter(here), scale),
    );
    return h("div.lane", { key }, h("div.label", h("code", pool), h("span.sub", market)), track);
  });
  const label = `${plural(job.attempts.length, "attempt")}; the table below lists them`;
  return [
    h("div.timeline", { role: "img", "aria-label": label }, rows, axis(start, end)),
    legend(legendFor(job.attempts)),
    attemptTable(job.attempts),
  ];
}

function legendFor(attempts) {
  const { flex, ...usual } = LEGEND;
  return attempts.some(({ market }) => market === "flex") ? LEGEND : usual;
}

function machineSpan(machine) {
  const [from, to] = [seconds(machine.launched_at), endOf(machine)];
  return { style: "overhead", from, to, what: machine.id };
}

function attemptSpans(attempt) {
  if (!attempt.running_at) return [];
  const keptUntil = seconds(attempt.kept_until);
  const askedAt = keptUntil - attempt.checkpointing_s;
  const span = (style, what, from, to) =>
    to > from ? [{ style, what: `Attempt ${attempt.number}, ${what}`, from, to }] : [];
  const rest = attempt.ended_at ? ["wasted", "lost"] : ["unsaved", "not saved yet"];
  return [
    ...span(attempt.market, "kept", seconds(attempt.running_at), askedAt),
    ...span("saving", "saving", askedAt, keptUntil),
    ...span(...rest, keptUntil, endOf(attempt)),
  ];
}

/** A replica has nothing to save, so none of its time is at risk. */
function servingSpans(attempt) {
  if (!attempt.running_at) return [];
  const [from, to] = [seconds(attempt.running_at), endOf(attempt)];
  return [{ style: attempt.market, what: `Attempt ${attempt.number}`, from, to }];
}

function bar({ style, from, to, what }, scale) {
  const css = { left: `${scale(from) * 100}%`, width: `${(scale(to) - scale(from)) * 100}%` };
  const title = `${what}: ${duration(to - from)} from ${clock(from)}`;
  return h("i.span", { key: what, class: style, css, title });
}

function marks(events, scale) {
  const bySlot = new Map();
  for (const { kind, at, message } of events) {
    const place = scale(seconds(at));
    bySlot.set(`${kind} ${Math.floor(place * SLOTS)}`, { kind, at, message, place });
  }
  return [...bySlot.values()].map(({ kind, at, message, place }) => {
    const title = `${clock(seconds(at))} ${message}`;
    return h("i.mark", {
      key: kind + at,
      class: MARKS[kind],
      css: { left: `${place * 100}%` },
      title,
    });
  });
}

function axis(start, end) {
  const word = end - start > 3600 ? dayAndMinute : clock;
  const labels = AXIS_MARKS.map((at) =>
    h("span", { css: { left: `${at * 100}%` } }, word(start + at * (end - start))),
  );
  return h("div.lane", h("div"), h("div.axis", labels));
}

function attemptTable(attempts) {
  if (!attempts.length) return null;
  const [older, recent] = [attempts.slice(0, -LISTED_ATTEMPTS), attempts.slice(-LISTED_ATTEMPTS)];
  const list = (rows) => table(COLUMNS, rows, (attempt) => attempt.number);
  const summary = h("summary", plural(older.length, "earlier attempt"));
  return [older.length > 0 && h("details.padded", summary, list(older)), list(recent)];
}

function where({ number, pool, market, nodes }) {
  return [h("b.ordinal", `#${number}`), h("code", pool), ` ${market}`, nodes > 1 && ` × ${nodes}`];
}

const COLUMNS = [
  ["Attempt", where, "wide"],
  ["Version", (a) => `v${a.version}`],
  ["Outcome", (a) => badge(a.end ?? (a.running_at ? "running" : "starting"))],
  ["Resumed from", (a) => a.resumed_from ?? (a.running_at ? "the beginning" : NONE), "text"],
  ["Started", (a) => clock(seconds(a.started_at)), "number minor"],
  ["Lasted", (a) => duration(endOf(a) - seconds(a.started_at)), "number"],
  ["Saving", (a) => (a.checkpointing_s ? duration(a.checkpointing_s) : NONE), "number"],
  ["Lost work", (a) => (a.lost_s === null ? NONE : duration(a.lost_s)), "number"],
];
