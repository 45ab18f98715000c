// One alert: what is wrong, what it costs and what to do. It folds to a line or two.

import { titleOf } from "./alert_titles.js";
import { get, now, post } from "./api.js";
import { h } from "./dom.js";
import {
  clock,
  count,
  duration,
  hourly,
  money,
  pairs,
  plural,
  seconds,
  shortened,
  slack,
} from "./format.js";
import { badge, cause, command, nameLink, since, toast, tone } from "./parts.js";
import { fleetHref, jobHref } from "./route.js";

const LISTED_ANSWERS = 4;
const RAISED_SHOWN = 10;
const NAMED_JOBS = 3;
const NAME_LETTERS = 26;
const MOST_JOBS = 1000;
const DELIVERIES = {
  sent: ["page sent", "muted"],
  waiting: ["page waiting", "warn"],
  failed: ["page failed", "bad"],
  no_target: ["no target to page", "warn"],
};

const narrow = matchMedia("(max-width: 900px)");

// A digest names only an alert's first jobs, until the reader asks for the rest.
let jobsListed = null;
addEventListener("hashchange", () => (jobsListed = null));

export const readDigest = (params) =>
  get("v1/alerts/digest", { ...params, jobs_listed: jobsListed });

/** The open alerts of one job or group, with its own figures and commands. */
export const readRaised = (job) => readDigest({ job, limit: RAISED_SHOWN });

/** Cards start open where they leave room for the rest: if they matter `most`, or are alone. */
export function alertCards(digest, refresh, { most = false, hrefOfAll = "#/alerts" } = {}) {
  const [wide, alone] = [!narrow.matches, digest.count === 1];
  const open = most ? wide || alone : wide && alone;
  const cards = digest.items.map((brief) => alertCard(brief, refresh, open));
  const rest = digest.count - cards.length;
  const more = plural(rest, "more open alert");
  return [cards, rest > 0 && h("p.more", hrefOfAll ? h("a", { href: hrefOfAll }, more) : more)];
}

export function alertCard(brief, refresh, open = false) {
  const { alert, detail } = brief;
  const firing = alert.status === "firing";
  const wrong = h(
    "div",
    h("h3", firing ? "What is wrong" : "What was wrong"),
    alert.causes.length > 1
      ? alert.causes.map((each) => oneCause(alert, each))
      : [cause(alert.causes[0]?.summary ?? alert.summary, detail ?? ""), allJobs(alert, refresh)],
    brief.other_job_count > 0 &&
      h("p.muted", `It also covers ${plural(brief.other_job_count, "other job")}.`),
    answers(alert.answers),
  );
  const rest = firing && [
    h("div", h("h3", "What it costs"), costs(brief)),
    h("div.remedy", h("h3", "What to do"), h("ol.steps", alert.steps.map(step))),
  ];
  const mood = firing && !brief.cleared ? tone(alert.severity) : "over";
  return h(
    "article.alert",
    { key: alert.id, class: mood, "aria-label": titleOf(alert.kind) },
    h(
      "details",
      { open },
      headline(alert),
      h("div", { class: firing && "story" }, wrong, rest),
      firing && h("footer", acknowledgement(brief, refresh)),
      alert.deliveries.filter((delivery) => delivery.error).map(unsent),
    ),
  );
}

function headline(alert) {
  const began = seconds(alert.since);
  const lasted = duration((alert.resolved_at ? seconds(alert.resolved_at) : now()) - began);
  const age = `${alert.resolved_at ? "from" : "since"} ${clock(began)}, for ${lasted}`;
  const [delivery, mood] = DELIVERIES[alert.delivery];
  return h(
    "summary",
    badge(alert.resolved_at ? "resolved" : alert.severity),
    h("h2", titleOf(alert.kind)),
    h("span.muted", age),
    h("span.delivery", { class: mood }, delivery, alert.acknowledged && ", acknowledged"),
    h("span.gist.clipped", inALine(alert)),
  );
}

function inALine(alert) {
  const [first] = alert.jobs;
  const what = alert.causes.length === 1 ? alert.causes[0].summary : alert.summary;
  if (!first) return what;
  const name = shortened(alert.job_names[first] || first, NAME_LETTERS);
  const values = pairs(alert.job_values[first] ?? {});
  const others = alert.job_count > 1 ? ["and", plural(alert.job_count - 1, "other")] : [];
  return `${[name, ...values, ...others].join(" ")}: ${what}`;
}

function oneCause(alert, { summary, jobs, job_count: total }) {
  // Only the members of one group fail in one alert, and their ids start with its id.
  const href = fleetHref({ show: "Failed", search: jobs[0].replace(/m\d+$/, "") });
  const rest = total > jobs.length && h("a", { href }, "all its failed members");
  return h("div.one-cause", { key: summary }, cause(summary), jobLinks(alert, jobs, total, rest));
}

function allJobs(alert, refresh) {
  const unlisted = alert.job_count - alert.jobs.length;
  const toggle = () => {
    if (unlisted > 0) jobsListed = MOST_JOBS;
    refresh();
  };
  const rest = unlisted > 0 && h("span.muted", `${count(unlisted)} not listed`);
  return jobLinks(alert, alert.jobs, alert.job_count, rest, toggle);
}

function jobLinks(alert, ids, total, rest, toggle) {
  const link = (id) => {
    const job = { name: alert.job_names[id] || id, values: alert.job_values[id] };
    return h("span", { key: id }, nameLink(job, jobHref(id)));
  };
  return [
    h("p.links", ids.slice(0, NAMED_JOBS).map(link)),
    total > NAMED_JOBS &&
      h(
        "details",
        { key: "jobs", on: { toggle } },
        h("summary", `and ${count(total - NAMED_JOBS)} more`),
        h("p.links", ids.slice(NAMED_JOBS).map(link), rest),
      ),
  ];
}

export function answers(byPool) {
  const all = Object.entries(byPool);
  if (!all.length) return null;
  const line = ([pool, answer]) => h("li", { key: pool }, h("code", pool), " ", answer);
  const rest = all.slice(LISTED_ANSWERS);
  return [
    h("ul.answers", { "aria-label": "Pools tried" }, all.slice(0, LISTED_ANSWERS).map(line)),
    rest.length > 0 &&
      h("details", h("summary", plural(rest.length, "more pool")), h("ul.answers", rest.map(line))),
  ];
}

function costs({ alert, stake }) {
  if (!alert.job_count) return h("p.muted", "Not known: it concerns the deployment, not one job.");
  const hasBudget = stake && stake.budget !== null;
  const facts = [
    stake && ["Billing now", stake.hourly_cost ? hourly(stake.hourly_cost) : "nothing"],
    stake && ["Spent so far", money(stake.cost)],
    hasBudget && ["Budget left", `${money(stake.budget_left)} of ${money(stake.budget)}`],
    !hasBudget && ["Last checkpoint", alert.checkpoint_at ? since(alert.checkpoint_at) : "none"],
    stake?.unsaved_s > 0 && ["Unsaved work", duration(stake.unsaved_s)],
    stake && stake.least_slack_s !== null && ["Deadline", slack(stake.least_slack_s)],
  ];
  const line = ([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value));
  return h("dl.facts", facts.filter(Boolean).map(line));
}

function step({ text, command: line }) {
  return h("li", { key: text }, h("p", text), line && command(line));
}

function acknowledgement({ alert, may_acknowledge: allowed, cleared }, refresh) {
  const { by, at } = alert.acknowledged ?? {};
  const note = by && h("p.muted", `Acknowledged by ${by} at ${clock(seconds(at))}.`);
  // A stopped job's alert comes back when another member fails, and can be cleared again.
  if (by && (cleared || !alert.causes.length)) return note;
  if (!allowed) return note || h("p.muted", "Only the owner or an admin may acknowledge it.");
  const click = async () => {
    try {
      const reply = await post(`v1/alerts/${encodeURIComponent(alert.id)}/ack`);
      toast(`Acknowledged by ${reply.acknowledged.by}`);
    } catch (error) {
      toast(`Not acknowledged: ${error.message}`);
    }
    refresh();
  };
  return [note, h("button.button", { type: "button", on: { click } }, "Acknowledge")];
}

function unsent({ target, error }) {
  return h("p.unsent", { key: target }, `Not delivered to ${target}: ${error}`);
}
