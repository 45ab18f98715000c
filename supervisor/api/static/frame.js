// What surrounds every view: the navigation, and word of any trouble with the daemon itself.

import { now } from "./api.js";
import { h } from "./dom.js";
import { clock, count } from "./format.js";

const TABS = { fleet: "Fleet", alerts: "Alerts", groups: "Groups", costs: "Costs", pools: "Pools" };

export function brand(deployment) {
  const icon = h("img", { src: "static/icon.svg", alt: "", width: 24, height: 24 });
  return h("div.brand", icon, h("b", "spot-supervisor"), deployment && h("span", deployment));
}

export function masthead(tab, { fleet, alerts, me }, signOut) {
  const open =
    alerts?.count > 0 &&
    h("span.tally", { class: alerts.critical ? "bad" : "warn" }, count(alerts.count));
  const links = Object.entries(TABS).map(([name, label]) => {
    const attributes = { key: name, href: `#/${name}`, "aria-current": name === tab && "page" };
    return h("a", attributes, label, name === "alerts" && open);
  });
  return h(
    "header.masthead",
    brand(fleet?.name),
    h("nav", { "aria-label": "Views" }, links),
    me && h("span.user", { title: "Signed in" }, me.name, isPromoted(me) && h("small", "admin")),
    h("button.quiet", { type: "button", on: { click: signOut } }, "Sign out"),
  );
}

const isPromoted = (me) => me.admin && me.name !== "admin";

export const isUnreachable = (common) => common.errors.health?.status === 0;

export function banner(common, errors) {
  return h("div", { key: "banner", role: "alert" }, trouble(common, errors));
}

function trouble(common, errors) {
  const say = (title, text) => h("p.banner", h("strong", title), ` ${text}`);
  if (isUnreachable(common)) {
    const age = common.data.health ? `This page is frozen as it was at ${clock(now())}. ` : "";
    const meaning =
      "Running jobs carry on, but while no daemon runs, no evicted machine is replaced.";
    return say("The daemon cannot be reached.", `${age}${meaning} Trying again.`);
  }
  const problems = common.data.health?.problems ?? [];
  if (problems.length) {
    const text = `${problems.join("; ")}. What you see may be out of date.`;
    return say("Evictions may not be acted on:", `${text} Run supervisorctl doctor.`);
  }
  const failure = errors.find((error) => error.status !== 404);
  return failure && say("Some of this page is out of date:", `${failure.message}.`);
}
