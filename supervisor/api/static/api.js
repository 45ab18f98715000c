// Calls the daemon, with the token.

const TOKEN_KEY = "spot-supervisor token";
const TIMEOUT_MS = 10_000;
const SKEW_IGNORED_MS = 5000; // the Date header is only good to a second or two

let answeredMs = Date.now();

class ApiError extends Error {
  /** `status` is 0 when no daemon answered. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * The daemon's time at its last answer, in seconds. So a phone's clock cannot age a checkpoint,
 * and nothing on the page grows older while the daemon is away.
 */
export function now() {
  return answeredMs / 1000;
}

export function token() {
  return sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY);
}

export function keepToken(value, onThisDevice) {
  (onThisDevice ? localStorage : sessionStorage).setItem(TOKEN_KEY, value);
}

export function forgetToken() {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(TOKEN_KEY);
}

export function jobPath(id, rest = "") {
  return `v1/jobs/${encodeURIComponent(id)}${rest}`;
}

/** Empty parameters are left out, and a list repeats its name. */
export function query(params) {
  const pairs = Object.entries(params).flatMap(([name, given]) =>
    [given].flat().flatMap((value) => (value ? [[name, value]] : [])),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export function get(path, params = {}) {
  return call(path + query(params), { method: "GET" });
}

export function post(path, body = {}) {
  return call(path, { method: "POST", body: JSON.stringify(body) });
}

// Paths are relative, so the page also works under a proxy's prefix.
async function call(path, request) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${token()}` };
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  let reply, body;
  try {
    reply = await fetch(path, { ...request, headers, signal, cache: "no-store" });
    body = await reply.json();
  } catch {
    // A proxy's own error page is no answer from the daemon either.
    const why = reply
      ? `the answer was an unreadable ${reply.status}`
      : "the daemon did not answer";
    throw new ApiError(0, why);
  }
  const stated = Date.parse(reply.headers.get("Date"));
  if (reply.ok) answeredMs = Math.abs(stated - Date.now()) > SKEW_IGNORED_MS ? stated : Date.now();
  if (reply.ok || body.problems) return body;
  throw new ApiError(reply.status, body.error ?? `the answer was ${reply.status}`);
}
