import { alertCards } from "../alert_card.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { filters, isNarrowed, scopeOf } from "../filters.js";
import { count, duration, hourly, money, percent } from "../format.js";
import { ACTIVE, countOf, jobList, readJobs } from "../job_list.js";
import { awaited, heading, stat } from "../parts.js";
import { coverage } from "./costs.js";

export const SHOWN_ALERTS = 2;

export function fleetView(_, refresh) {
  return {
    tab: "fleet",
    title: () => "Fleet",
    sources: (params) => ({
      jobs: () => readJobs(params),
      ...(isNarrowed(params) && { narrowed: () => get("v1/fleet", scopeOf(params)) }),
    }),
    render({ data, errors }, params) {
      // Good news is given only on fresh evidence.
      const calm = data.alerts?.count === 0 && !errors.alerts && !errors.health && data.health?.ok;
      const source = isNarrowed(params) ? "narrowed" : "fleet";
      return [
        heading(
          "Fleet",
          calm && h("span.badge.good", "No open alerts"),
          filters(data.fleet, params),
        ),
        data.alerts && alertCards(data.alerts, refresh),
        data[source] ? figures(data[source]) : awaited(errors[source]),
        data.narrowed && coverage(data.narrowed),
        jobList({ data, errors }, params),
      ];
    },
  };
}

function figures({ jobs, machines, hourly_cost, total }) {
  const running = jobs.running ?? 0;
  const markets = machines.flex ? ["spot", "flex", "on-demand"] : ["spot", "on-demand"];
  const byMarket = markets.map((market) => `${count(machines[market] ?? 0)} ${market}`);
  const ran = total.useful_s + total.lost_s;
  const compared = `${money(total.cost)} spent, ${money(total.on_demand_cost)} if on-demand`;
  const share = total.saving_fraction > 0 && h("small", percent(total.saving_fraction));
  const lostNote = ran
    ? `${((100 * total.lost_s) / ran).toFixed(1)}% of running time`
    : "nothing has run";
  return h(
    "dl.stats",
    stat("Money saved", [money(total.saving), share], compared, total.saving > 0 && "good"),
    stat("Billing now", hourly(hourly_cost), byMarket.join(", ")),
    stat(
      "Jobs running",
      count(running),
      `${count(countOf(jobs, ACTIVE) - running)} waiting or starting`,
    ),
    stat("Work lost", duration(total.lost_s), lostNote),
  );
}
