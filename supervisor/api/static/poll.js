// Keeps a set of readings fresh. Each has a loop of its own, so a slow one holds up no other.

const EVERY_MS = 2000;
const SELDOM_MS = 10_000;
const HIDDEN_EVERY_MS = 30_000;
const REST_FACTOR = 5; // a struggling daemon is asked less often
const LONGEST_REST_MS = 10_000;

export class Poller {
  data = {}; // the last good reading of each source
  errors = {};
  awaited = new Set(); // sources that have not answered since they were given
  #sources = {};
  #timers = new Map();
  #round = 0;
  #changed;

  constructor(changed) {
    this.#changed = changed;
  }

  /** `sources` maps a name to an async function. Answers to earlier sources are dropped. */
  watch(sources) {
    this.#sources = sources;
    this.awaited = new Set(Object.keys(sources));
    const kept = (all) => Object.entries(all).filter(([name]) => this.awaited.has(name));
    this.data = Object.fromEntries(kept(this.data));
    this.errors = Object.fromEntries(kept(this.errors));
    this.refresh();
  }

  refresh() {
    this.#round += 1;
    for (const timer of this.#timers.values()) clearTimeout(timer);
    for (const name of Object.keys(this.#sources)) this.#read(name, this.#round);
  }

  clear() {
    this.watch({});
  }

  async #read(name, round) {
    const began = performance.now();
    const [result] = await Promise.allSettled([this.#sources[name]()]);
    if (round !== this.#round) return;
    if (result.status === "fulfilled") {
      this.data[name] = result.value;
      delete this.errors[name];
    } else {
      this.errors[name] = result.reason;
      // What it last gave was the answer to another question, such as an earlier filter.
      if (this.awaited.has(name)) delete this.data[name];
    }
    this.awaited.delete(name);
    const restMs = Math.min((performance.now() - began) * REST_FACTOR, LONGEST_REST_MS);
    const everyMs = this.#sources[name].everyMs ?? EVERY_MS;
    const pauseMs = document.hidden ? HIDDEN_EVERY_MS : Math.max(everyMs, restMs);
    const again = () => this.#read(name, round);
    this.#timers.set(name, setTimeout(again, pauseMs));
    this.#changed();
  }
}

/** A source that costs the daemon more, and so is read less often. */
export const seldom = (source) => Object.assign(source, { everyMs: SELDOM_MS });

/** A source of everything that a cursor route has listed so far, up to the newest `kept`. */
export function accumulate(readPage, kept) {
  let [items, cursor] = [[], ""];
  return async () => {
    const from = cursor;
    const page = await readPage(from);
    if (cursor === from) [items, cursor] = [[...items, ...page.items].slice(-kept), page.cursor];
    return items;
  };
}
