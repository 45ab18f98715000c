// The address after `#` names the view and its filters, so any view can be linked to.

import { query } from "./api.js";

export function route() {
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [name, id = ""] = path.split("/");
  const given = new URLSearchParams(search);
  const params = { ...Object.fromEntries(given), label: given.getAll("label") };
  return { path, name, id: decoded(id), params };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed, with a bare %
  }
}

/** The present view with other filters, from its first page unless a cursor is among them. */
export function refined(changes) {
  const { path, params } = route();
  return `#/${path}${query({ ...params, cursor: "", ...changes })}`;
}

let typedHash = null;

/** However many keys it takes, a search is one step for the Back button. */
export function searchFor(search) {
  if (location.hash === typedHash) location.replace(refined({ search }));
  else location.assign(refined({ search }));
  typedHash = location.hash;
}

export const fleetHref = (params) => `#/fleet${query(params)}`;
export const jobHref = (id) => `#/jobs/${encodeURIComponent(id)}`;
export const groupHref = (id) => `#/groups/${encodeURIComponent(id)}`;
