// Narrowing a view to an owner and to labels. The daemon does the filtering and the totalling.

import { h } from "./dom.js";
import { pairs, shortened } from "./format.js";
import { choice } from "./parts.js";
import { refined } from "./route.js";

const TAG_LETTERS = 36;

/** The parameters that the daemon's lists and totals share with the address. */
export const scopeOf = ({ owner, label }) => ({ owner, label });
export const isNarrowed = ({ owner, label }) => Boolean(owner || label.length);

const brief = (text) => shortened(text, TAG_LETTERS);

/** `fleet` names the owners and labels in use. One user with no labels needs no filter. */
export function filters(fleet, params) {
  const { owner = "", label } = params;
  const owners = [...new Set([...(fleet?.owners ?? []), owner])].filter(Boolean);
  const others = (fleet?.labels ?? []).filter((each) => !label.includes(each));
  const options = (first, all) => [["", first], ...all.map((each) => [each, brief(each)])];
  const chosen = label.map((each) => {
    const href = refined({ label: label.filter((other) => other !== each) });
    return h("a.tag.chosen", { key: each, href, title: `Stop filtering by ${each}` }, brief(each));
  });
  return h(
    "div.filters",
    chosen,
    others.length > 0 &&
      choice("Label", options(label.length ? "Add a label" : "Any label", others), "", (added) => ({
        label: [...label, added],
      })),
    (owner || owners.length > 1) &&
      choice("Owner", options("Any owner", owners), owner, (name) => ({ owner: name })),
  );
}

/** A job's owner and labels. Each leads to `hrefFor` the filter that finds its like. */
export function tags(job, hrefFor) {
  const tag = (text, title, filter) =>
    h("a.tag", { key: title, href: hrefFor(filter), title }, brief(text));
  return h(
    "span.tags",
    tag(job.owner, `Owned by ${job.owner}`, { owner: job.owner }),
    pairs(job.labels).map((pair) => tag(pair, `Labelled ${pair}`, { label: [pair] })),
  );
}

/** The present view, narrowed further. */
export function narrowedBy(params) {
  return ({ owner = params.owner, label = [] }) =>
    refined({ owner, label: [...new Set([...params.label, ...label])] });
}
