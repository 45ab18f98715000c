// A page of jobs. The daemon does the filtering, the counting and the paging.

import { titleOf } from "./alert_titles.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { isNarrowed, narrowedBy, scopeOf, tags } from "./filters.js";
import { NONE, count, figure, money, percent, slack } from "./format.js";
import { gistOf, machinesLeft } from "./job_summary.js";
import {
  awaited,
  badge,
  card,
  empty,
  meter,
  nameLink,
  pager,
  searchBox,
  since,
  table,
} from "./parts.js";
import { jobHref, refined } from "./route.js";

export const PAGE = 50;
export const ACTIVE = ["pending", "starting", "running", "recovering"];
const FILTERS = {
  All: [],
  Active: ACTIVE,
  Waiting: ["pending", "recovering"],
  Failed: ["failed"],
  Succeeded: ["succeeded"],
  Cancelled: ["cancelled"],
};

export const countOf = (byState, states) => states.reduce((n, s) => n + (byState[s] ?? 0), 0);

const chosen = (params) => (Object.hasOwn(FILTERS, params.show) ? params.show : "All");

export function readJobs(params, more = {}) {
  const filters = { state: FILTERS[chosen(params)], search: params.search?.trim() };
  const page = { cursor: params.cursor, limit: PAGE };
  return get("v1/jobs", { ...filters, ...scopeOf(params), ...page, ...more });
}

/** `group` is given on a group's page, where all members have one owner and the same labels. */
export function jobList({ data, errors }, params, group) {
  const counts = data.jobs?.counts;
  const chips = Object.entries(FILTERS).map(([name, states]) =>
    h(
      "a",
      {
        key: name,
        href: refined({ show: name }),
        "aria-current": name === chosen(params) && "true",
      },
      name,
      counts && h("span", count(countOf(counts, states.length ? states : Object.keys(counts)))),
    ),
  );
  const tools = [
    h("nav.chips", { "aria-label": "Filter" }, chips),
    searchBox("Name, id or value", params),
  ];
  const body = data.jobs ? rows(data.jobs, params, group) : awaited(errors.jobs);
  return h("div.listing", card("Jobs", tools, body));
}

function rows(page, params, group) {
  const pages = pager(page, params, group && ["First", "Next"]);
  if (page.items.length) return [table(columns(params, group), page.items, (job) => job.id), pages];
  if (params.search || params.cursor || chosen(params) !== "All" || isNarrowed(params)) {
    return [empty("No job matches", "Try another filter or search."), pages];
  }
  return empty("No jobs yet", "Start one with ", h("code", "supervisorctl submit job.yaml"), ".");
}

/** With `params`, its owner and labels are shown too, and narrow the view. */
export function named(job, href, params) {
  const about = h("span.sub.about", h("code", job.id), params && tags(job, narrowedBy(params)));
  return [nameLink(job, href), about];
}

export function costCell(job) {
  const saved = job.saving_fraction;
  const note = saved >= 0 ? `${percent(saved)} saved` : "over on-demand";
  return [money(job.cost), saved !== null && h("span.sub", note)];
}

function status(job) {
  const alerts = job.alerts.filter((kind) => kind !== "job_failed");
  const flags = [...alerts.map(titleOf), machinesLeft(job)].filter(Boolean);
  return [
    badge(job.state),
    flags.map((text) => [" ", h("span.flag", { key: text }, text)]),
    h("span.sub.clipped", { title: gistOf(job) }, gistOf(job)),
  ];
}

function progress(job) {
  const late = job.slack_s < 0;
  const pace = job.slack_s !== null && h("span.sub", { class: late && "bad" }, slack(job.slack_s));
  if (job.outran_estimate) {
    return [h("span.warn", "past its estimate"), pace || h("span.sub", "finish unknown")];
  }
  if (job.progress === null) return h("span.muted", NONE);
  return [h("span.gauge", meter(job.progress, late && "bad"), percent(job.progress)), pace];
}

function columns(params, group) {
  const metric = group?.rank_by?.metric;
  const score = (job) =>
    Object.hasOwn(job.metrics, metric) ? h("b", figure(job.metrics[metric])) : NONE;
  const saved = (job) => (job.checkpoint ? since(job.checkpoint.committed_at) : NONE);
  return [
    ["Job", (job) => named(job, jobHref(job.id), !group && params), "lead"],
    ["State", status, "wide"],
    group?.rank_by && [metric, score, "number metric"],
    ["Progress", progress],
    ["Checkpoint", saved, group?.rank_by ? "number minor" : "number"],
    ["Attempts", (job) => count(job.attempts.at(-1)?.number ?? 0), "number minor"],
    ["Cost", costCell, "number"],
    !group && ["Submitted", (job) => since(job.submitted_at), "number minor"],
  ].filter(Boolean);
}
