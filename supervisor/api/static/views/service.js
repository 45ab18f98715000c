// A service's page: whether it has its replicas, where they run, and what became of the last ones.

import { actions } from "../actions.js";
import { alertCards } from "../alert_card.js";
import { h } from "../dom.js";
import { NONE, count, duration, endOf, hourly, plural, seconds } from "../format.js";
import { costCard } from "../job_figures.js";
import { gistOf, particulars } from "../job_summary.js";
import {
  awaited,
  badge,
  card,
  cause,
  command,
  empty,
  heading,
  meter,
  nameLink,
  pager,
  since,
  table,
} from "../parts.js";
import { jobHref } from "../route.js";

const LISTED_ENDINGS = 10;

export function servicePage({ data, errors }, params, refresh) {
  const service = data.group;
  const members = data.jobs?.items ?? [];
  const replicas = data.jobs ? replicaRows(data.jobs, params) : awaited(errors.jobs);
  return [
    heading(service.name, badge(service.state), actions(service, data.me, refresh)),
    h(
      "div.summary",
      cause(gistOf(service)),
      particulars(service, h("span", `version ${service.version}`)),
    ),
    data.raised && alertCards(data.raised, refresh),
    h("div.trio", readinessCard(service), endpointCard(service), costCard(service)),
    h("div.listing", card("Replicas", null, replicas)),
    endingsCard(members),
  ];
}

/** A bar for the ready replicas, against those wanted. */
export function readiness({ service, replicas_ready: ready, ended_at: ended }) {
  const isShort = !ended && service && ready < service.wanted;
  return meter(service ? ready / service.wanted : 0, isShort && "bad");
}

function readinessCard(job) {
  const { service, replicas_ready: ready } = job;
  if (job.ended_at) return card("Readiness", null, empty("It has ended"));
  if (!service) return card("Readiness", null, awaited());
  const isShort = ready < service.wanted;
  const spare = ready > service.wanted && `and ${count(ready - service.wanted)} more`;
  const note = isShort && service.short_since ? ["short since ", since(service.short_since)] : spare;
  const figure = `${count(Math.min(ready, service.wanted))} of ${count(service.wanted)} ready`;
  const range = `It follows the load, from ${service.min} to ${plural(service.max, "replica")}.`;
  const rolling = `Version ${service.updating_to} is replacing version ${service.version}.`;
  const body = [
    h("p.verdict", h("strong", { class: isShort ? "bad" : "good" }, figure), h("span.muted", note)),
    readiness(job),
    service.max > service.min && h("p.muted", range),
    service.updating_to && h("p", rolling),
    service.update_failure && h("p.warn", `The last update failed. Version ${service.version} stays.`),
  ];
  return card("Readiness", null, h("div.padded", body));
}

function endpointCard({ endpoint, ended_at: ended }) {
  const note = ended ? "It refuses requests until the service is resumed." : "It takes a bearer token.";
  return card("Endpoint", null, h("div.padded", command(endpoint), h("p.muted", note)));
}

const running = (member) => member.attempts.findLast((attempt) => !attempt.ended_at);

/** A member with no replica stands by for the next, and is not worth a row. */
function replicaRows(page, params) {
  const shown = page.items.filter((member) => member.replica_state !== "standing_by");
  const pages = pager(page, params, ["First", "Next"]);
  if (!shown.length) return [empty("No replica", "None is running or being asked for."), pages];
  return [table(REPLICA_COLUMNS, shown, (member) => member.id), pages];
}

const state = (member) => [
  badge(member.replica_state),
  h("span.sub.clipped", { title: gistOf(member) }, gistOf(member)),
];

const where = (attempt) =>
  attempt ? [h("code", attempt.pool), h("span.sub", attempt.market)] : NONE;

const lasted = (attempt) => (attempt ? duration(endOf(attempt) - seconds(attempt.started_at)) : NONE);

const REPLICA_COLUMNS = [
  ["Member", (member) => nameLink(member, jobHref(member.id)), "lead"],
  ["State", state, "wide"],
  ["Pool", (member) => where(running(member)), "text"],
  ["Version", (member) => `v${member.version}`],
  ["Up for", (member) => lasted(running(member)), "number"],
  ["Billing now", (member) => hourly(member.hourly_cost), "number"],
];

function endingsCard(members) {
  const ended = members
    .flatMap((member) => member.attempts.map((attempt) => ({ ...attempt, member })))
    .filter((attempt) => attempt.ended_at)
    .sort((a, b) => endOf(b) - endOf(a))
    .slice(0, LISTED_ENDINGS);
  const key = (attempt) => `${attempt.member.id} ${attempt.number}`;
  return ended.length > 0 && card("Recently ended", null, table(ENDING_COLUMNS, ended, key));
}

const ENDING_COLUMNS = [
  ["Member", ({ member }) => nameLink(member, jobHref(member.id)), "lead"],
  ["Outcome", (attempt) => badge(attempt.end)],
  ["Pool", where],
  ["Version", (attempt) => `v${attempt.version}`, "minor"],
  ["Lasted", lasted, "number minor"],
  ["Ended", (attempt) => since(attempt.ended_at), "number"],
];
