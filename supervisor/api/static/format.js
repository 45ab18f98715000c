// Numbers and times as people read them.

import { now } from "./api.js";

export const NONE = "–";

const UTC_MOMENT = /(\d{4}-\d\d-\d\d) (\d\d:\d\d(?::\d\d)?) UTC/g;
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const toSecond = new Intl.DateTimeFormat("en", { ...CLOCK, second: "2-digit" });
const toMinute = new Intl.DateTimeFormat("en", { ...DAY, ...CLOCK });
const dated = new Intl.DateTimeFormat("en", { ...DAY, ...CLOCK, second: "2-digit" });

export const seconds = (timestamp) => Date.parse(timestamp) / 1000;
export const endOf = ({ ended_at }) => (ended_at ? seconds(ended_at) : now());
export const count = (value) => value.toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;
export const pairs = (values) => Object.entries(values).map(([key, value]) => `${key}=${value}`);
export const uncoloured = (text) => text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");

export function money(dollars) {
  const size = Math.abs(dollars);
  const digits = size >= 1000 ? 0 : size >= 0.1 || size < 0.00005 ? 2 : size >= 0.01 ? 3 : 4;
  const options = { minimumFractionDigits: Math.min(digits, 2), maximumFractionDigits: digits };
  return `${dollars <= -0.00005 ? "−" : ""}$${size.toLocaleString("en", options)}`;
}

export const hourly = (dollars) => (dollars === null ? NONE : `${money(dollars)}/h`);

export function duration(span) {
  const whole = Math.max(Math.round(span), 0);
  const pair = (big, bigUnit, small, smallUnit) =>
    `${count(Math.floor(big))}${bigUnit}` + (small >= 1 ? ` ${Math.floor(small)}${smallUnit}` : "");
  if (whole >= 86400) return pair(whole / 86400, "d", (whole % 86400) / 3600, "h");
  if (whole >= 3600) return pair(whole / 3600, "h", (whole % 3600) / 60, "m");
  if (whole >= 60) return pair(whole / 60, "m", whole < 600 ? whole % 60 : 0, "s");
  return `${whole}s`;
}

export const ago = (timestamp) => `${duration(now() - seconds(timestamp))} ago`;

/** In the reader's own time zone, with the date unless it is today. */
export function clock(moment) {
  const date = new Date(moment * 1000);
  const today = date.toDateString() === new Date(now() * 1000).toDateString();
  return (today ? toSecond : dated).format(date);
}

/** The daemon words its moments in UTC. */
export const inOwnZone = (text) =>
  text.replace(UTC_MOMENT, (whole, day, time) => {
    const moment = seconds(`${day}T${time}Z`);
    return Number.isNaN(moment) ? whole : clock(moment);
  });

export const dayAndMinute = (moment) => toMinute.format(moment * 1000);

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${(size / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** A metric, which may be a loss of 3e-7 or a count of ten billion tokens. */
export function figure(value) {
  if (value === null) return "NaN";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return value.toExponential(2);
  const digits = size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return value.toLocaleString("en", digits);
}

/** Cut in the middle, since names tend to differ at their ends. */
export function shortened(text, limit) {
  const letters = [...text];
  if (letters.length <= limit) return text;
  const tail = Math.floor(limit / 3);
  return `${letters.slice(0, limit - tail - 1).join("")}…${letters.slice(-tail).join("")}`;
}

export function slack(span) {
  return span < 0 ? `${duration(-span)} late` : `${duration(span)} to spare`;
}
