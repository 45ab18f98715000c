// What the dashboard can do to a job, each behind a question.

import { jobPath, post } from "./api.js";
import { h } from "./dom.js";
import { ago, plural } from "./format.js";
import { swept, toast } from "./parts.js";

/** The daemon checks rights by itself. This only spares the reader a refusal. */
export function actions(job, me, refresh) {
  const disabled = !me || !(me.admin || me.name === job.owner);
  const button = (style, label, question) => {
    const click = () => ask(question(job), refresh);
    const attributes = { key: question.name, class: style, disabled, on: { click } };
    return h("button.button", { type: "button", ...attributes }, label);
  };
  const buttons = [
    (job.can_drill || job.replicas_ready > 0) && button(null, "Run a drill", drill),
    !job.ended_at && !isReplica(job) && button("bad", `Cancel ${kindOf(job)}`, cancel),
    !job.members && job.machines_kept_until && button("bad", "Release the machine", release),
  ].filter(Boolean);
  const note = `Only ${job.owner === "admin" ? "" : `${job.owner} or `}an admin may change it`;
  return h("div.actions", me && disabled && buttons.length > 0 && h("span.sub", note), buttons);
}

/** A service's member. It can be drilled, but ends only with its service. */
export const isReplica = (job) => Boolean(job.replica_state);

const kindOf = (job) => (job.endpoint ? "service" : job.members ? "group" : "job");

const subject = (job) => h("p.subject", job.name, " ", swept(job.values));

function cancel(job) {
  const kind = kindOf(job);
  let later = "It has no checkpoint yet. This starts it again:";
  if (job.endpoint) later = "Its endpoint refuses requests until you start it again:";
  else if (job.checkpoint || job.members) {
    later = "Its checkpoints stay, and this continues from the last:";
  }
  return {
    title: kind === "group" ? "Cancel every job in this group?" : `Cancel this ${kind}?`,
    body: [
      subject(job),
      h("p", `Its machines are removed. ${later}`),
      h("p", h("code", `supervisorctl resume ${job.id}`)),
    ],
    decline: "Keep it",
    accept: `Cancel the ${kind}`,
    async act() {
      const after = await post(jobPath(job.id, "/cancel"));
      if (cancelled(after) <= cancelled(job)) return `It had already ended: ${after.state}`;
      const left = after.machine_count;
      return left ? `Cancelled: ${plural(left, "machine")} shutting down` : "Cancelled";
    },
  };
}

const cancelled = ({ members, state }) => (members ?? { [state]: 1 }).cancelled ?? 0;

function release(job) {
  return {
    title: "Release the machine?",
    body: [subject(job), h("p", "Whatever is only on its disk is lost. Its checkpoints stay.")],
    decline: "Keep it",
    accept: "Release it",
    async act() {
      const left = (await post(jobPath(job.id, "/cancel"))).machine_count;
      return left ? `${plural(left, "machine")} shutting down` : "No machine is left";
    },
  };
}

function drill(job) {
  const nodes = job.attempts.at(-1)?.nodes ?? 1;
  const saved = job.checkpoint
    ? `Work since the last checkpoint, ${ago(job.checkpoint.committed_at)}, is lost.`
    : "It has no checkpoint, so all its work is lost.";
  const [withNotice, without] =
    job.endpoint || isReplica(job)
      ? ["The replica serves on while another starts.", "It dies with its requests in flight."]
      : ["The job is asked to save first.", saved];
  const choice = (value, checked, title, note) =>
    h(
      "label.choice",
      h("input", { type: "radio", name: "notice", value, checked }),
      h("span", title, h("span.sub", note)),
    );
  const node = { type: "number", name: "node", min: 0, max: nodes - 1, value: 0, required: true };
  return {
    title: "Run an eviction drill?",
    body: [
      subject(job),
      h("p", "This really takes a machine away, as the cloud would."),
      choice("usual", true, "With the pool's usual notice", withNotice),
      choice("none", false, "Without warning", without),
      nodes > 1 && h("label.field", "Node", h("input", node)),
    ],
    decline: "Not now",
    accept: "Evict the machine",
    async act(form) {
      const notice_s = form.get("notice") === "none" ? 0 : null;
      await post(jobPath(job.id, "/evict"), { notice_s, node: Number(form.get("node")) });
      return "The drill has begun";
    },
  };
}

/** `act` resolves to what came of it, going by the daemon's reply. */
function ask({ title, body, decline, accept, act }, refresh) {
  const problem = h("p.problem", { role: "alert" });
  let busy = false;
  const submit = async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    try {
      const outcome = await act(new FormData(event.target));
      dialog.close();
      // The button that opened the dialog is about to go.
      document.querySelector("h1").focus();
      toast(outcome);
    } catch (error) {
      const doubt = error.status ? "" : "; it may or may not have acted, so look before you retry";
      problem.textContent = error.message + doubt;
    }
    busy = false;
    refresh();
  };
  // The harmless answer has the focus, so that a second Enter destroys nothing.
  const harmless = { type: "button", autofocus: true, on: { click: () => dialog.close() } };
  const buttons = h(
    "footer",
    h("button.button", harmless, decline),
    h("button.button.danger", accept),
  );
  const dialog = h(
    "dialog",
    { "aria-label": title, on: { close: () => dialog.remove() } },
    h("form", { on: { submit } }, h("h2", title), body, problem, buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
}
