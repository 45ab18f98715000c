// Back returns to where the reader was. The browser would try before the page has its data.

const places = new Map(); // by entry of the history
let entry = null;
let pending = null;

history.scrollRestoration = "manual";

/** Call it when the address has changed, before drawing. */
export function arrive({ moved, paged }) {
  if (!pending) places.set(entry, scrollY);
  if (!history.state) history.replaceState(Math.random(), "");
  entry = history.state;
  const place = places.get(entry);
  if (moved) scrollTo(0, 0);
  if (place !== undefined) pending = () => scrollTo(0, place);
  else pending = paged && !moved ? toTopOfList : null;
}

/** Call it once the view is drawn with all its data. */
export function settle() {
  pending?.();
  pending = null;
}

function toTopOfList() {
  const list = document.querySelector(".listing");
  if (list?.getBoundingClientRect().top < 0) list.scrollIntoView();
}
