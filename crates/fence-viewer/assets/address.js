// What the reader has chosen is in the address, and how far they have read is in its entry of the
// history. So a reload, Back and a copied link all keep the view.

import { folds } from "./dom.js";

const MAX_KEPT_FOLDS = 500;
const SAVE_PERIOD_MS = 200;

function parameters() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {string} name */
export function chosen(name) {
  return parameters().get(name) ?? "";
}

/**
 * @param {Record<string, string>} changes An empty value removes its name.
 * @param {string[]} [kept] The other names to keep; by default, all.
 */
export function addressWith(changes, kept) {
  const others = [...parameters()].filter(([name]) => kept?.includes(name) ?? true);
  const all = Object.entries({ ...Object.fromEntries(others), ...changes });
  return `#${new URLSearchParams(all.filter(([, value]) => value))}`;
}

/**
 * @param {Record<string, string>} changes
 * @param {boolean} [isStep] Back undoes it.
 */
export function choose(changes, isStep) {
  savePlace();
  if (isStep) history.pushState(history.state, "", addressWith(changes));
  else history.replaceState(history.state, "", addressWith(changes));
}

/** Until the page is drawn, its place is the saved one. */
let isPlaced = false;
let loads = 0;

export function savePlace() {
  if (!isPlaced) return;
  /** @type {Place} */
  const place = { top: scrollY, folds: [...folds].slice(-MAX_KEPT_FOLDS) };
  history.replaceState(place, "");
}

/** Before a view is drawn. Gives the function to call once it is, with the list that is still being filled. */
export function loadPlace() {
  /** @type {Place} */
  const place = history.state ?? { top: 0, folds: [] };
  isPlaced = false;
  folds.clear();
  for (const [key, isOpen] of place.folds) folds.set(key, isOpen);
  const load = ++loads;
  return async (/** @type {Element} */ list, /** @type {Promise<void>} */ filled) => {
    scrollTo(0, place.top);
    const { top } = list.getBoundingClientRect();
    await filled;
    if (load !== loads) return;
    // The page may have been too short. A reader who has moved since stays where they are.
    if (Math.abs(list.getBoundingClientRect().top - top) < 2) scrollTo(0, place.top);
    isPlaced = true;
  };
}

export function watchPlace() {
  history.scrollRestoration = "manual";
  let timer = 0;
  const saveSoon = () => {
    timer ||= setTimeout(() => ((timer = 0), savePlace()), SAVE_PERIOD_MS);
  };
  for (const change of ["scroll", "toggle"]) addEventListener(change, saveSoon, true);
  for (const departure of ["click", "beforeunload"]) addEventListener(departure, savePlace, true);
  // The entry has changed, and the view has yet to follow.
  addEventListener("popstate", () => (clearTimeout(timer), (timer = 0)));
}
