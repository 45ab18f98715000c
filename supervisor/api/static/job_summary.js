// What heads the page of a job or a group: whose it is, what it waits for, what is left of it.

import { get, jobPath } from "./api.js";
import { h } from "./dom.js";
import { tags } from "./filters.js";
import { clock, count, inOwnZone, plural, seconds } from "./format.js";
import { badge, command, nameLink, since } from "./parts.js";
import { fleetHref, jobHref } from "./route.js";

const LISTED_PARENTS = 10;

/** An ended job's reason may quote its output, which is left as it was printed. */
export const gistOf = (job) => (job.ended_at ? job.gist : inOwnZone(job.gist));

/** A job's machines may bill for a while after it has ended. */
export function machinesLeft(job) {
  if (job.shutting_down) return `${plural(job.shutting_down, "machine")} shutting down`;
  return (
    job.machines_kept_until && `kept for a look until ${clock(seconds(job.machines_kept_until))}`
  );
}

/** The job, with the `parents` that it is to run after. */
export async function readJob(id) {
  const job = await get(jobPath(id));
  const waits = job.ended_at ? [] : job.after.slice(0, LISTED_PARENTS);
  const read = (parent) => get(jobPath(parent)).catch(() => ({ id: parent, name: parent }));
  return { ...job, parents: await Promise.all(waits.map(read)) };
}

/** `more` are further short facts. */
export function particulars(job, ...more) {
  return [
    h(
      "p.links.muted",
      h("code", job.id),
      tags(job, fleetHref),
      h("span", "submitted ", since(job.submitted_at)),
      job.priority !== 0 && h("span", `priority ${job.priority}`),
      job.after.length > 0 && h("span", "after ", h("code", job.after.join(", "))),
      more,
      job.removed && h("span", "its data was removed"),
      job.ended_at && !job.machine_count && h("span", "no machine left"),
    ),
    parents(job),
    leftovers(job),
  ];
}

function parents(job) {
  if (job.parents.every((parent) => parent.state === "succeeded")) return null;
  const line = (parent) =>
    h(
      "li",
      { key: parent.id },
      nameLink(parent, jobHref(parent.id)),
      parent.state && badge(parent.state),
    );
  const rest = job.after.length - job.parents.length;
  return h(
    "div.callout",
    h("strong", "It runs once these have succeeded"),
    h("ul.parents", job.parents.map(line), rest > 0 && h("li.muted", `and ${count(rest)} more`)),
  );
}

function leftovers(job) {
  if (job.ended_at && job.shutting_down) {
    const note = "A machine bills until its cloud says that it is gone.";
    return h("div.callout", h("strong", machinesLeft(job)), h("p.muted", note));
  }
  if (!job.machines_kept_until || job.members) return null;
  return h(
    "div.callout",
    h("strong", `Its machine is ${machinesLeft(job)}`),
    h("p.muted", "It bills until then, unless you resume the job or release the machine."),
    command(`supervisorctl ssh ${job.id}`),
  );
}
