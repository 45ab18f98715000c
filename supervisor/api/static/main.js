// Chooses the view, keeps its readings fresh and draws it.
//
// A view is opened with an id and a `refresh` function. It gives its `tab`, `title(data)`,
// `sources(params)` to poll, and `render({data, errors}, params)`.

import { readDigest } from "./alert_card.js";
import { forgetToken, get, token } from "./api.js";
import { h, show } from "./dom.js";
import { banner, isUnreachable, masthead } from "./frame.js";
import { Poller } from "./poll.js";
import { route } from "./route.js";
import { arrive, settle } from "./scroll.js";
import { alertsView } from "./views/alerts.js";
import { costsView } from "./views/costs.js";
import { SHOWN_ALERTS, fleetView } from "./views/fleet.js";
import { groupsView, groupView } from "./views/groups.js";
import { jobView } from "./views/job.js";
import { poolsView } from "./views/pools.js";
import { signIn } from "./views/sign_in.js";

const LISTS = new Map(
  Object.entries({ alerts: alertsView, groups: groupsView, costs: costsView, pools: poolsView }),
);
const DETAILS = new Map(Object.entries({ jobs: jobView, groups: groupView }));
const COMMON = {
  health: () => get("readyz"),
  me: () => get("v1/me"),
  fleet: () => get("v1/fleet"),
  alerts: () => readDigest({ limit: SHOWN_ALERTS }),
};

// What would ask the daemon for something, and so cannot work while it is away.
const CONTROLS = "input, select, .button, .chips, .tag";
const GATHER_MS = 40; // readings that arrive together share a drawing

const page = document.getElementById("page");
const common = new Poller(drawSoon);
const own = new Poller(drawSoon);
let drawTimer = null;
let view = null;
let viewPath = null;
let viewCursor = null;

function start() {
  common.watch(COMMON);
  navigate();
}

function signOut(why) {
  forgetToken();
  common.clear();
  own.clear();
  view = viewPath = null;
  document.querySelector("dialog")?.close();
  document.title = "Sign in · spot-supervisor";
  show(page, signIn(why, start));
  page.querySelector("input[type=password]").focus();
}

function refresh() {
  common.refresh();
  own.refresh();
}

function navigate() {
  if (!token()) return signOut();
  const { path, name, id, params } = route();
  const moved = path !== viewPath;
  arrive({ moved, paged: params.cursor !== viewCursor });
  viewCursor = params.cursor;
  if (moved) {
    document.querySelector("dialog")?.close();
    own.clear();
    view = ((id ? DETAILS : LISTS).get(name) ?? fleetView)(id, refresh);
    viewPath = path;
  }
  own.watch(view.sources(params));
  draw();
  if (moved) page.querySelector("h1").focus({ preventScroll: true });
}

function drawSoon() {
  drawTimer ??= setTimeout(() => {
    drawTimer = null;
    if (view) draw();
  }, GATHER_MS);
}

function draw() {
  const data = { ...common.data, ...own.data };
  const errors = { ...common.errors, ...own.errors };
  if (Object.values(errors).some((error) => error.status === 401)) {
    return signOut("The daemon did not accept that token.");
  }
  const [frozen, loading] = [isUnreachable(common), own.awaited.size > 0];
  const main = h(
    "main",
    { key: viewPath, class: frozen && "frozen", "aria-busy": loading && "true" },
    view.render({ data, errors }, route().params),
  );
  if (frozen) for (const control of main.querySelectorAll(CONTROLS)) control.inert = true;
  show(
    page,
    masthead(view.tab, data, () => signOut()),
    banner(common, Object.values(errors)),
    main,
  );
  if (!loading) settle();
  const flag = frozen ? "(offline) " : data.alerts?.count ? `(${data.alerts.count}) ` : "";
  document.title = `${flag}${view.title(data)} · ${data.fleet?.name ?? "spot-supervisor"}`;
}

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
if (token()) start();
else signOut();
