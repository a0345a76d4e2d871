// The entry of a report: draws the data that the file carries.

import { watchPlace } from "./address.js";
import { archiveCursor } from "./archive.js";
import { el } from "./dom.js";
import { bindSearchKey } from "./explorer.js";
import { sessionView } from "./session-view.js";
import { sum } from "./words.js";

/** @param {string} id */
function embedded(id) {
  const element = document.getElementById(id);
  element?.remove();
  return JSON.parse(element?.textContent ?? "");
}

function showReport() {
  /** @type {ArchiveTier[]} */
  const tiers = embedded("archive-data");
  const origin = {
    open: () => archiveCursor(tiers),
    leftOut: sum(tiers.map((tier) => tier.left_out)),
    file: embedded("origin-data").file,
    live: false,
  };
  const view = sessionView(origin, el("span", "brand", "fence"), new AbortController().signal);
  document.body.append(el("main", "", view.element));
  view.show(embedded("summary-data"), null);
  bindSearchKey();
  watchPlace();
}

showReport();
