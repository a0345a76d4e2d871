// One event as a row that opens to show all its fields.

import { badge, codeLines, el, fold } from "./dom.js";
import { OUTCOMES, baseName, clipped, clock, figure, subject } from "./words.js";

// Laying out very long lines would stall the page. A search still looks at all of the text.
const ROW_CHARS = 300;
const FIELD_CHARS = 4096;

/**
 * @param {string} list Tells apart two lists that hold the same event.
 * @param {FenceEvent} event
 */
export function eventRow(list, event) {
  const heading = [
    el("span", "time faint", clock(event.time) || (event.line ? `line ${event.line}` : "")),
    el("span", "kind", event.kind),
    el("code", "subject", clipped(subject(event), ROW_CHARS)),
    el("span", "marks", ...eventMarks(event)),
    el("code", "program faint", baseName(event.exe)),
  ];
  return el("li", "", fold(`${list} ${event.seq}`, false, heading, () => eventFields(event)));
}

/** @param {FenceEvent} event */
function eventMarks({ kind, verdict, outcome, result, count, unresolved, truncated }) {
  return [
    count > 1 && el("span", "count", `×${figure(count)}`),
    verdict === "violation" ? badge("bad", OUTCOMES[outcome].word) : result !== "ok" && el("span", "faint", result),
    verdict === "quiet" && badge("plain", "quiet"),
    kind === "lost" && badge("warn", "gap"),
    unresolved && badge("warn", "unresolved"),
    truncated && badge("warn", "cut"),
  ];
}

/** @param {FenceEvent} event */
function eventFields(event) {
  // An archive numbers events by itself, and that number would be mistaken for the daemon's.
  const fromArchive = typeof event.time === "number";
  const shown = fromArchive ? { ...event, seq: undefined, time: event.time ? new Date(event.time) : undefined } : event;
  return codeLines(JSON.stringify(shown, (_, value) => (typeof value === "string" ? clipped(value, FIELD_CHARS) : value), 2));
}
