import { actions, isReplica } from "../actions.js";
import { alertCards, answers, readRaised } from "../alert_card.js";
import { get, jobPath } from "../api.js";
import { metricsCard, readCurves } from "../curves.js";
import { h } from "../dom.js";
import { eventList } from "../event_list.js";
import { bytes } from "../format.js";
import { costCard, paceCard, timeCard } from "../job_figures.js";
import { gistOf, particulars, readJob } from "../job_summary.js";
import { LogView } from "../log_view.js";
import { awaited, badge, card, cause, choice, empty, heading, since, swept } from "../parts.js";
import { accumulate, seldom } from "../poll.js";
import { groupHref, jobHref } from "../route.js";
import { timeline } from "../timeline.js";
import { absent } from "./absent.js";

const EVENTS_KEPT = 2000;

export function jobView(id, refresh) {
  const events = accumulate((cursor) => get(jobPath(id, "/events"), { cursor }), EVENTS_KEPT);
  let log, logAttempt;
  return {
    tab: "fleet",
    title: (data) => data.job?.name ?? id,
    sources({ attempt = "" }) {
      if (attempt !== logAttempt) [log, logAttempt] = [new LogView(id, attempt), attempt];
      return {
        job: () => readJob(id),
        machines: () => get(jobPath(id, "/machines")),
        cost: () => get("v1/cost", { job: id }),
        raised: () => readRaised(id),
        curves: seldom(() => readCurves(id)),
        events,
        logDropped: () => log.read(),
      };
    },
    render({ data, errors }, params) {
      const { job } = data;
      if (!job) return absent(id, errors.job);
      // Commands take a name or a group's id in place of a job's id, so people will here too.
      if (job.members) location.replace(groupHref(job.id));
      else if (job.id !== id) location.replace(jobHref(job.id));
      const history = data.events ? eventList(data.events, params.before) : awaited(errors.events);
      const pace = !isReplica(job) && paceCard(job);
      return [
        heading(job.name, swept(job.values), badge(job.state), actions(job, data.me, refresh)),
        summary(job, data.raised?.items.map((item) => item.alert.kind) ?? []),
        data.raised && alertCards(data.raised, refresh, { most: true }),
        h(pace ? "div.trio" : "div.duo", costCard(job), pace, timeCard(data.cost?.total, errors.cost)),
        metricsCard(job, data.curves),
        card("Timeline", null, timeline(job, data.machines ?? [], data.events ?? [])),
        h("div.duo", logCard(job, log, logAttempt, data.logDropped), card("Events", null, history)),
      ];
    },
  };
}

/** `shown` are the kinds of alert on the page, which would repeat the reason or the answers. */
function summary(job, shown) {
  const saved = job.checkpoint;
  return h(
    "div.summary",
    !shown.includes("job_failed") && cause(gistOf(job), job.reason),
    job.state !== "running" && !shown.includes("no_capacity") && answers(job.refusals),
    particulars(
      job,
      job.group && h("a", { href: groupHref(job.group) }, isReplica(job) ? "in a service" : "in a group"),
      job.version > 1 && h("span", `version ${job.version}`),
      saved &&
        h("span", `${saved.name} (${bytes(saved.size_bytes)}) saved `, since(saved.committed_at)),
    ),
  );
}

function logCard(job, log, attempt, dropped) {
  if (job.removed) {
    const what = [h("code", "supervisorctl rm"), " deleted it, with the checkpoints and outputs."];
    return card("Log", null, empty("The log was removed", what));
  }
  const parts = [
    ["", "Setup and all attempts"],
    ...job.attempts.map(({ number }) => [String(number), `Attempt ${number}`]),
  ];
  const rest = [
    "This is the end of the log. ",
    h("code", `supervisorctl logs ${job.id}`),
    " prints it all.",
  ];
  return card(
    "Log",
    choice("Part of the log", parts, attempt, (number) => ({ attempt: number })),
    h("div", { island: log.element, class: job.ended_at && "ended" }),
    dropped && h("p.padded.muted", rest),
  );
}
