import { alertCard, alertCards, readDigest } from "../alert_card.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import { awaited, empty, heading } from "../parts.js";

const LISTED = 100;

export function alertsView(_, refresh) {
  const folded = (title, briefs, ...notes) =>
    h(
      "section.history",
      { key: title, "aria-label": title },
      h("h2", title),
      briefs.map((brief) => alertCard(brief, refresh)),
      notes,
    );
  const history = ({ items, count }) =>
    folded(
      "Resolved",
      items,
      !count && h("div.card", empty("Nothing yet", "Alerts are kept here after they resolve.")),
      count > items.length && h("p.muted", `and ${plural(count - items.length, "older alert")}`),
    );
  return {
    tab: "alerts",
    title: () => "Alerts",
    sources: () => ({
      open: () => readDigest({ limit: LISTED }),
      firing: () => readDigest({ cleared: true, limit: LISTED }),
      resolved: () => readDigest({ status: "resolved", limit: LISTED }),
    }),
    render({ data, errors }) {
      const cleared = data.firing?.items.filter((brief) => brief.cleared) ?? [];
      return [
        heading("Alerts"),
        data.open ? open(data.open, refresh) : awaited(errors.open),
        cleared.length > 0 && folded("Acknowledged", cleared),
        data.resolved ? history(data.resolved) : awaited(errors.resolved),
      ];
    },
  };
}

function open(digest, refresh) {
  if (digest.count) return alertCards(digest, refresh, { most: true, hrefOfAll: null });
  const hint = [h("code", "supervisorctl alerts test"), " checks that a page would reach you."];
  return h("div.card", empty("No open alerts", hint));
}
