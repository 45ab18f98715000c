// The pieces that views are made of.

import { h } from "./dom.js";
import { ago, pairs, percent, shortened, uncoloured } from "./format.js";
import { refined, searchFor } from "./route.js";

const TOAST_MS = 5000;
const NAME_LETTERS = 44;
const VALUE_LETTERS = 40;
const TONES = {
  running: "good",
  ready: "good",
  succeeded: "done",
  starting: "busy",
  recovering: "warn",
  under_notice: "warn",
  unready: "warn",
  evicted: "warn",
  warning: "warn",
  refusing: "warn",
  no_capacity: "warn",
  lost: "bad",
  failed: "bad",
  crashed: "bad",
  timed_out: "bad",
  restore_failed: "bad",
  critical: "bad",
};

export const tone = (word) => TONES[word] ?? "plain";

export function badge(word) {
  return h("span.badge", { class: tone(word) }, word.replaceAll("_", " "));
}

export function heading(title, ...beside) {
  return h("div.heading", h("h1", { tabindex: -1 }, title), beside);
}

export function card(title, tools, ...body) {
  const top = h("header", h("h2", title), tools);
  return h("section.card", { key: title, "aria-label": title }, top, body);
}

export function stat(label, value, note, mood) {
  return h("div.stat", h("dt", label), h("dd.value", { class: mood }, value), h("dd.note", note));
}

export function empty(title, ...hint) {
  return h("div.empty", h("strong", title), h("p", hint));
}

/** In place of a reading that has not come. The banner gives the cause. */
export function awaited(error) {
  return h("div.empty", error ? "This cannot be read right now." : "Loading…");
}

export function since(timestamp) {
  return h("time", { datetime: timestamp, title: timestamp }, ago(timestamp));
}

/** A reason in a line, and under it the job's last output if the reason quotes any. */
export function cause(gist, reason = gist) {
  const output = uncoloured(reason).split("\n").slice(1).join("\n");
  return [
    h("p.cause", gist),
    output && h("details", h("summary", "Its last output"), h("pre.quote", output)),
  ];
}

export function meter(fraction, mood) {
  const width = percent(Math.min(Math.max(fraction, 0), 1));
  return h("span.meter", { "aria-hidden": "true" }, h("i", { class: mood, css: { width } }));
}

export function legend(entries) {
  const entry = ([style, text]) => h("li", { key: style }, h("i", { class: style }), text);
  return h("ul.legend", Object.entries(entries).map(entry));
}

/** `columns` are [title, cell, class]. On a phone each row becomes a block, labelled by titles. */
export function table(columns, rows, keyOf) {
  const head = columns.map(([title, , style]) => h("th", { scope: "col", class: style }, title));
  const line = (row) =>
    columns.map(([title, cell, style]) =>
      h("td", { class: style, "data-label": title }, cell(row)),
    );
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, line(row)));
  return h("table", h("thead", h("tr", head)), h("tbody", body));
}

export function pager(page, params, [first, next] = ["Newest", "Older"]) {
  if (!page.more && !params.cursor) return null;
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    params.cursor && h("a.button", { key: "first", href: refined({}) }, first),
    page.more && h("a.button", { key: "next", href: refined({ cursor: page.cursor }) }, next),
  );
}

export function searchBox(label, params) {
  const input = ({ target }) => searchFor(target.value);
  const attributes = { type: "search", placeholder: label, "aria-label": label, maxlength: 200 };
  return h("input", { ...attributes, value: params.search, on: { input } });
}

/** A choice that is kept in the address. `options` are [value, label]. */
export function choice(label, options, chosen, changesFor) {
  const option = ([value, text]) =>
    h("option", { key: value, value: value || true, selected: value === chosen }, text);
  const change = ({ target }) => location.assign(refined(changesFor(target.value)));
  return h("select", { key: label, "aria-label": label, on: { change } }, options.map(option));
}

/** A link to a job or a group. A sweep's members differ only in their values. */
export function nameLink({ name, values }, href) {
  return [h("a.name", { href, title: name }, shortened(name, NAME_LETTERS)), swept(values)];
}

export function swept(values = {}) {
  const all = pairs(values);
  const text = all.map((pair) => shortened(pair, VALUE_LETTERS)).join(" ");
  return text && h("code.values", { title: all.join(" ") }, text);
}

export function command(text) {
  const click = async ({ currentTarget }) => {
    // Selected as well, because browsers offer the clipboard only over HTTPS and on localhost.
    getSelection().selectAllChildren(currentTarget.previousSibling);
    const [copy] = await Promise.allSettled([(async () => navigator.clipboard.writeText(text))()]);
    toast(copy.status === "fulfilled" ? "Copied" : "Selected, ready to copy");
  };
  const button = h(
    "button",
    { type: "button", "aria-label": `Copy ${text}`, on: { click } },
    "Copy",
  );
  // Word by word, or a line could break between an option's hyphens.
  const words = text.split(" ").map((word, n) => [n > 0 && " ", h("span", word)]);
  return h("div.command", h("code", words), button);
}

let toastTimer;

export function toast(message) {
  const element = document.getElementById("toast");
  element.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), TOAST_MS);
}
