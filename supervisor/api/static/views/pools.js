import { get } from "../api.js";
import { h } from "../dom.js";
import { NONE, ago, count, duration, hourly, percent, plural } from "../format.js";
import { awaited, badge, empty, heading, meter, searchBox, table } from "../parts.js";

const LISTED = 100;

export function poolsView() {
  return {
    tab: "pools",
    title: () => "Pools",
    sources: () => ({ pools: () => get("v1/pools") }),
    render: ({ data, errors }, params) => [
      heading("Pools", h("div.actions", searchBox("Pool or accelerator", params))),
      h("div.card", data.pools ? rows(data.pools, params.search ?? "") : awaited(errors.pools)),
      h(
        "p.muted",
        "Prices are for one machine. Rates are measured on your own spot machines, without drills.",
      ),
    ],
  };
}

function rows(pools, search) {
  const wanted = search.trim().toLowerCase();
  const found = pools
    .filter((pool) => `${pool.pool} ${pool.accelerators ?? ""}`.toLowerCase().includes(wanted))
    .sort((a, b) => isTried(b) - isTried(a) || (a.spot_price ?? 1e9) - (b.spot_price ?? 1e9));
  if (!found.length && wanted) return empty("No pool matches", "Try another search.");
  if (!found.length) return empty("No pools yet", "A cloud's pools appear once a job fits them.");
  const rest = found.length - LISTED;
  return [
    table(COLUMNS, found.slice(0, LISTED), (pool) => pool.pool),
    rest > 0 && h("p.padded.muted", `Search to see the other ${count(rest)}.`),
  ];
}

const isTried = (pool) => pool.launches + pool.refusals + pool.instances > 0;

function name(pool) {
  const refusal = pool.last_refusal && `refused ${ago(pool.refused_at)}: ${pool.last_refusal}`;
  const notes = [pool.accelerators, refusal].filter(Boolean).join(" · ");
  return [
    h("code", pool.pool),
    pool.flag && [" ", badge(pool.flag)],
    h("span.sub.clipped", { title: notes }, notes),
  ];
}

function discount({ spot_price, on_demand_price }) {
  if (spot_price === null || !on_demand_price) return NONE;
  const off = 1 - spot_price / on_demand_price;
  return h("span.gauge", meter(off), percent(off));
}

function evictions(pool) {
  if (pool.evictions_per_hour === null) return h("span.muted", "not measured");
  const evidence = h("span.sub", `${count(pool.evictions)} in ${duration(pool.lived_s)}`);
  return [
    `${pool.evictions_per_hour.toLocaleString("en", { maximumSignificantDigits: 2 })}/h`,
    evidence,
  ];
}

function machines({ instances, capacity }) {
  return [count(instances), capacity !== null && h("span.sub", `spot capacity ${count(capacity)}`)];
}

function launches(pool) {
  return [
    count(pool.launches),
    pool.refusals > 0 && h("span.sub", plural(pool.refusals, "refusal")),
  ];
}

function onDemand({ on_demand_price, flex_price }) {
  const flex = flex_price !== null && h("span.sub", `flex ${hourly(flex_price)}`);
  return [hourly(on_demand_price), flex];
}

const COLUMNS = [
  ["Pool", name, "wide"],
  ["Spot", (pool) => hourly(pool.spot_price), "number"],
  ["On-demand", onDemand, "number"],
  ["Discount", discount],
  ["Evictions", evictions, "number"],
  ["Machines", machines, "number"],
  ["Launches", launches, "number"],
];
