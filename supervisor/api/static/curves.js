// A job's metrics: the latest of each, and its curve across attempts.

import { get, jobPath } from "./api.js";
import { h } from "./dom.js";
import { clock, count, figure, plural } from "./format.js";
import { card, legend } from "./parts.js";

const POINTS = 400; // about as many as a curve is wide in pixels
const UNFOLDED = 6;
const SIZE = 1000; // of the drawing, which is stretched to fit
const COLOURS = ["first", "second", "third", "fourth"];

export const readCurves = (job) => get(jobPath(job, "/metrics"), { points: POINTS });

const colourOf = (attempt) => COLOURS[(attempt - 1) % COLOURS.length];

export function metricsCard(job, history) {
  const curves = history?.curves ?? [];
  const { step, ...latest } = job.metrics;
  const undrawn = Object.keys(latest).filter((name) => !curves.some((c) => c.name === name));
  const all = [...curves, ...undrawn.map((name) => ({ name, segments: [] }))];
  if (!all.length) return null;
  const grid = (some) =>
    h(
      "div.curves",
      some.map((curve) => chart(curve, job.metrics)),
    );
  const rest = all.slice(UNFOLDED);
  const leftOut = history?.left_out_attempts;
  return card(
    "Metrics",
    step !== undefined && h("span.muted", `at step ${figure(step)}`),
    grid(all.slice(0, UNFOLDED)),
    rest.length > 0 &&
      h("details.padded", h("summary", plural(rest.length, "more metric")), grid(rest)),
    attemptLegend(curves.flatMap((curve) => curve.segments)),
    leftOut > 0 &&
      h("p.padded.muted", `The curves leave out the first ${plural(leftOut, "attempt")}.`),
  );
}

function attemptLegend(segments) {
  const attempts = [...new Set(segments.map((segment) => segment.attempt))].sort((a, b) => a - b);
  const named = [...new Set(attempts.map(colourOf))].map((colour) => {
    const all = attempts.filter((attempt) => colourOf(attempt) === colour);
    const numbers = all.length > 3 ? [all[0], all[1], "…", all.at(-1)] : all;
    return [colour, `${all.length > 1 ? "Attempts" : "Attempt"} ${numbers.join(", ")}`];
  });
  const redone = segments.some((segment) => segment.redone);
  const entries = [...named, ...(redone ? [["redone", "Done again by a later attempt"]] : [])];
  return h("div.padded", legend(Object.fromEntries(entries)));
}

function chart({ name, axis, segments }, latest) {
  const value = Object.hasOwn(latest, name) && h("b", figure(latest[name]));
  const caption = h("figcaption", h("span", name), value);
  return h("figure", { key: `${axis} ${name}`, "aria-label": name }, caption, plot(axis, segments));
}

function plot(axis, segments) {
  const points = segments.flatMap((segment) => segment.points);
  const numbers = points.filter(([, y]) => y !== null);
  if (!numbers.length) return h("p.sub", points.length ? "It has only been NaN." : "No curve yet.");
  const [x, y] = [scale(points.map(([at]) => at)), scale(numbers.map(([, value]) => value))];
  const line = ({ attempt, redone, points: own }) => {
    // A NaN lifts the pen. A point on its own is drawn as a line of no length, which is a dot.
    const strokes = own.map(([at, value], n) => {
      if (value === null) return "";
      const place = `${x.place(at)} ${SIZE - y.place(value)}`;
      return n && own[n - 1][1] !== null ? `L${place}` : `M${place}h0`;
    });
    const style = redone ? "redone" : colourOf(attempt);
    const dots = own.length === 1 ? " dot" : "";
    return h("path", { class: style + dots, d: strokes.join(""), "data-attempt": attempt });
  };
  const drawing = h(
    "svg",
    { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    segments.toSorted((a, b) => b.redone - a.redone).map(line),
  );
  const word = axis === "time" ? clock : (at) => `step ${count(at)}`;
  const gaps = points.length > numbers.length && h("span.bad", "gaps are NaN");
  return h(
    "div.plot",
    h("div.range", h("span", figure(y.high)), h("span", figure(y.low))),
    drawing,
    h("div.domain", h("span", word(x.low)), gaps, h("span", word(x.high))),
  );
}

function scale(values) {
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  // In halves, since the distance between two of a job's numbers may be too large for a float.
  const share = (value) => (high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5);
  return { low, high, place: (value) => Math.round(share(value) * SIZE) };
}
