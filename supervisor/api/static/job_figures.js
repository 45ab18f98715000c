// What a job or a group has cost, and whether it will be in time.

import { h } from "./dom.js";
import { dayAndMinute, duration, endOf, hourly, money, percent, seconds, slack } from "./format.js";
import { awaited, card, legend, meter } from "./parts.js";

const USES = [
  ["useful_s", "spot", "Useful"],
  ["lost_s", "wasted", "Lost"],
  ["checkpointing_s", "saving", "Saving"],
  ["booting_s", "overhead", "Booting"],
  ["restoring_s", "restoring", "Restoring"],
  ["waiting_s", "waiting", "Waiting"],
];

function row(label, fraction, mood, value) {
  return h("div.row", { key: label }, h("span", label), meter(fraction, mood), h("b", value));
}

function verdict(text, mood, note) {
  return h("p.verdict", h("strong", { class: mood }, text), h("span.muted", note));
}

export function costCard(job) {
  const { cost, on_demand_cost: onDemand, saving, saving_fraction: share } = job;
  // A member's budget is its group's, so only the group's spending is set against it.
  const ownBudget = job.group ? null : job.budget;
  const top = Math.max(cost, onDemand, ownBudget ?? 0) || 1;
  const billing = job.hourly_cost > 0 && `billing ${hourly(job.hourly_cost)}`;
  let headline = verdict(`${money(cost)} spent`, null, billing || "no useful work to compare");
  if (share > 0) {
    const note = [`${percent(share)} below on-demand`, billing].filter(Boolean);
    headline = verdict(`${money(saving)} saved`, "good", note.join(", "));
  } else if (share !== null) {
    headline = verdict(`${money(-saving)} over on-demand`, null, billing);
  }
  const bars = [
    row("Spent", cost / top, null, money(cost)),
    row("On-demand", onDemand / top, "plain", money(onDemand)),
    ownBudget !== null && row("Budget", ownBudget / top, "plain", money(ownBudget)),
  ];
  return card("Cost", null, h("div.padded", headline, bars, budgetNote(job)));
}

function budgetNote({ budget, budget_left: left, budget_spent: spent, group }) {
  if (spent === null) return null;
  const whose = `Its group has spent ${money(spent)} of ${money(budget)}, and has ${money(left)} left.`;
  return h("p.muted", group ? whose : `${money(left)} of the budget is left.`);
}

export function paceCard(job) {
  const bars = [
    job.progress !== null && row("Work done", job.progress, null, percent(job.progress)),
  ];
  const deadline = job.deadline && seconds(job.deadline);
  if (deadline) {
    const start = seconds(job.submitted_at);
    const used = (endOf(job) - start) / (deadline - start);
    bars.push(row("Time used", used, used > 1 ? "bad" : "plain", percent(used)));
  }
  const finish = job.finish_at && dayAndMinute(seconds(job.finish_at));
  const forecast = job.outran_estimate
    ? "It has outrun its estimate, policy.work, and is not done."
    : finish && `Done by ${finish} if it runs from now on.`;
  const body = [paceVerdict(job, deadline), bars, forecast && h("p.muted", forecast)];
  return card("Pace", null, h("div.padded", body));
}

function paceVerdict(job, deadline) {
  const due = deadline && `due ${dayAndMinute(deadline)}`;
  const spare = deadline && job.state === "succeeded" ? deadline - endOf(job) : job.slack_s;
  if (spare !== null) return verdict(slack(spare), spare < 0 ? "bad" : "good", due);
  if (job.outran_estimate) return verdict("Finish unknown", "warn", due);
  if (deadline) return verdict(job.ended_at ? "Did not finish" : "Finish unknown", null, due);
  const hint = job.progress === null && "policy.deadline in the job file sets one";
  return verdict("No deadline", null, hint);
}

export function timeCard(total, error) {
  if (!total) return card("Time", null, awaited(error));
  const whole = USES.reduce((sum, [field]) => sum + total[field], 0);
  const share = (field) => total[field] / (whole || 1);
  const parts = USES.map(([field, style]) =>
    h("i", { key: field, class: style, css: { width: `${share(field) * 100}%` } }),
  );
  const labels = USES.map(([field, style, label]) => [style, `${label} ${duration(total[field])}`]);
  const headline = verdict(`${percent(share("useful_s"))} useful`, null, `of ${duration(whole)}`);
  const stack = h("div.stack", { "aria-hidden": "true" }, parts);
  return card("Time", null, h("div.padded", headline, stack, legend(Object.fromEntries(labels))));
}
