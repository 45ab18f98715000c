import { get } from "../api.js";
import { h } from "../dom.js";
import { filters, scopeOf } from "../filters.js";
import { NONE, count, duration, hourly, money } from "../format.js";
import { costCell } from "../job_list.js";
import { awaited, card, choice, empty, heading, meter, table } from "../parts.js";
import { fleetHref } from "../route.js";

const LISTED = 200;

export function costsView() {
  return {
    tab: "costs",
    title: () => "Costs",
    sources: (params) => ({
      costs: () => get("v1/cost", { ...scopeOf(params), by: params.by ?? "owner", limit: LISTED }),
    }),
    render({ data, errors }, params) {
      const by = params.by ?? "owner";
      const keys = (data.fleet?.labels ?? []).map((label) => `label:${label.split("=")[0]}`);
      const ways = [...new Set(["owner", ...keys, by])].map((way) => [way, `By ${nameOf(way)}`]);
      const body = data.costs ? rows(data.costs, params) : awaited(errors.costs);
      return [
        heading("Costs", filters(data.fleet, params)),
        card(
          "Totals",
          choice("Total by", ways, by, (way) => ({ by: way })),
          body,
        ),
        data.costs && coverage(data.costs),
      ];
    },
  };
}

const nameOf = (by) => by.replace(/^label:/, "");

export function coverage({ omits_retired }) {
  const text = "Totals for an owner or a label leave out the jobs past timing.keep_history.";
  return omits_retired && h("p.muted", text);
}

function rows({ items, total, retired, more, by }, params) {
  if (!items.length && !retired) return empty("No costs yet", "They appear with the first job.");
  const key = nameOf(by);
  const filterFor = ({ name }) =>
    by === "owner" ? { owner: name } : { label: [...params.label, `${key}=${name}`] };
  const name = (row) => {
    if (row === total) return h("b", "Total");
    if (row === retired) return ["Retired jobs", h("span.sub", "kept only as one sum")];
    if (!row.owner && !Object.hasOwn(row.labels, key)) return h("span.muted", `No ${key}`);
    return h(
      "a.name",
      { href: fleetHref({ ...scopeOf(params), ...filterFor(row) }) },
      row.name || "(empty)",
    );
  };
  const columns = [
    [by === "owner" ? "Owner" : key, name, "lead"],
    ["Share of the cost", (row) => row !== total && meter(row.cost / (total.cost || 1)), "wide"],
    ["Cost", costCell, "number"],
    ["On-demand", (row) => money(row.on_demand_cost), "number minor"],
    ["Billing now", (row) => hourly(row.hourly_cost), "number"],
    ["Jobs", (row) => (row === retired ? NONE : count(row.job_count)), "number"],
    ["Work lost", (row) => duration(row.lost_s), "number minor"],
  ];
  return [
    table(columns, [...items, retired, total].filter(Boolean), (row) => row.name),
    more && h("p.padded.muted", `These are the ${LISTED} dearest. The total includes the rest.`),
  ];
}
