import { actions } from "../actions.js";
import { alertCards, readRaised } from "../alert_card.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { filters, isNarrowed, scopeOf } from "../filters.js";
import { count, hourly } from "../format.js";
import { costCard, timeCard } from "../job_figures.js";
import { PAGE, costCell, countOf, jobList, named, readJobs } from "../job_list.js";
import { particulars, readJob } from "../job_summary.js";
import { awaited, badge, card, empty, heading, pager, since, table, tone } from "../parts.js";
import { groupHref, jobHref } from "../route.js";
import { absent } from "./absent.js";
import { readiness, servicePage } from "./service.js";

const ORDER = ["succeeded", "running", "starting", "recovering", "failed", "cancelled", "pending"];

export function groupsView() {
  return {
    tab: "groups",
    title: () => "Groups",
    sources: (params) => ({
      groups: () => get("v1/groups", { ...scopeOf(params), cursor: params.cursor, limit: PAGE }),
    }),
    render: ({ data, errors }, params) => [
      heading("Groups", filters(data.fleet, params)),
      h("div.card.listing", data.groups ? rows(data.groups, params) : awaited(errors.groups)),
    ],
  };
}

function rows(page, params) {
  const columns = [
    ["Group", (group) => named(group, groupHref(group.id), params), "lead"],
    ...COLUMNS,
  ];
  if (page.items.length) return [table(columns, page.items, (row) => row.id), pager(page, params)];
  if (isNarrowed(params)) return empty("No group matches", "Try another filter.");
  const keys = [h("code", "sweep"), ", ", h("code", "array"), " or ", h("code", "service")];
  return empty("No groups yet", "A job file with ", keys, " makes one.");
}

function members(group) {
  if (group.endpoint) return [readiness(group), h("span.sub", group.reason)];
  const size = countOf(group.members, ORDER);
  const part = (state) => {
    const width = `${(100 * (group.members[state] ?? 0)) / size}%`;
    return h("i", { key: state, class: tone(state), css: { width } });
  };
  return [h("div.stack", { "aria-hidden": "true" }, ORDER.map(part)), h("span.sub", group.reason)];
}

const ranking = ({ metric, goal }) =>
  `Listed by their latest ${metric}, ${goal === "min" ? "lowest" : "highest"} first.`;

const COLUMNS = [
  ["Members", members, "wide"],
  ["State", (group) => badge(group.state)],
  ["Billing now", (group) => hourly(group.hourly_cost), "number"],
  ["Cost", costCell, "number"],
  ["Submitted", (group) => since(group.submitted_at), "number minor"],
];

export function groupView(id, refresh) {
  return {
    tab: "groups",
    title: (data) => data.group?.name ?? id,
    sources: (params) => ({
      group: () => readJob(id),
      jobs: () => readJobs(params, { group: id, ranked: true }),
      cost: () => get("v1/cost", { job: id, limit: 1 }),
      raised: () => readRaised(id),
    }),
    render({ data, errors }, params) {
      const { group } = data;
      if (group && !group.members) location.replace(jobHref(group.id));
      else if (group && group.id !== id) location.replace(groupHref(group.id));
      if (!group?.members) return absent(id, errors.group);
      if (group.endpoint) return servicePage({ data, errors }, params, refresh);
      const done = `${count(group.members.succeeded ?? 0)} of ${count(countOf(group.members, ORDER))}`;
      const tally = h(
        "div.padded",
        h("p.verdict", h("strong", `${done} succeeded`)),
        members(group),
        group.rank_by && h("p.muted", ranking(group.rank_by)),
      );
      return [
        heading(group.name, badge(group.state), actions(group, data.me, refresh)),
        h("div.summary", particulars(group)),
        data.raised && alertCards(data.raised, refresh),
        h(
          "div.trio",
          costCard(group),
          card("Members", null, tally),
          timeCard(data.cost?.total, errors.cost),
        ),
        jobList({ data, errors }, params, group),
      ];
    },
  };
}
