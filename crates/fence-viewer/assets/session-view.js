// One session's page, the same in a report and live.

import { chosen, loadPlace } from "./address.js";
import { drawCoverage } from "./coverage.js";
import { el, redraw, visible } from "./dom.js";
import { eventRow } from "./event-list.js";
import { Explorer } from "./explorer.js";
import { drawFiles } from "./files.js";
import { drawGrants } from "./grants.js";
import { drawHosts } from "./hosts.js";
import { whenStill } from "./patch.js";
import { drawTimeline } from "./timeline.js";
import { drawHeading, drawVerdict, verdictOf } from "./verdict.js";
import { drawViolations } from "./violations.js";

/**
 * @param {Provenance} origin
 * @param {Content} controls Shown beside the heading.
 * @param {AbortSignal} signal
 */
export function sessionView(origin, controls, signal) {
  const returnToPlace = loadPlace();
  const part = (/** @type {string} */ id) => el("section", { id });
  const heading = el("div", { id: "heading" });
  const verdict = part("verdict");
  const violations = part("violations");
  const grants = part("grants");
  const latest = part("latest");
  const timeline = part("timeline");
  const files = part("files");
  const hosts = part("hosts");
  const coverage = part("coverage");
  const explorer = new Explorer(origin);
  const element = el(
    "div",
    "session",
    el("header", "", heading, controls),
    verdict,
    violations,
    grants,
    latest,
    timeline,
    files,
    hosts,
    coverage,
    explorer.element,
  );

  /** @type {Parameters<typeof show> | null} */
  let last = null;
  // All of it waits for a press to end, since what is in use is only known after the click.
  const catchUp = () => whenStill(element, () => !signal.aborted && last && draw(...last));
  for (const change of ["selectionchange", "toggle"]) document.addEventListener(change, catchUp, { signal, capture: true });
  latest.addEventListener("pointerleave", catchUp);
  const goBack = () => {
    if (origin.live && chosen("session") !== last?.[0].session.id) return;
    loadPlace()(explorer.element, explorer.readAddress());
  };
  addEventListener("hashchange", goBack, { signal });

  /**
   * @param {Summary} summary
   * @param {Granter | null} granter Null if the reader cannot change the session.
   */
  function show(summary, granter) {
    const isFirst = !last;
    last = [summary, granter];
    catchUp();
    const filled = explorer.catchUp();
    if (isFirst) returnToPlace(explorer.element, filled);
  }

  /** @type {typeof show} */
  function draw(summary, granter) {
    const { session } = summary;
    const arriving = origin.live && session.state !== "ended" ? summary.latest : [];
    document.title = visible(`${verdictOf(session).title} · ${session.name ?? session.id} · fence`);
    redraw(heading, [session.state, session.end, session.labels], () => drawHeading(session, origin));
    redraw(verdict, [session, summary.events, summary.expired], () => drawVerdict(summary, origin));
    const changes = [summary.grants, Boolean(granter), session.state];
    redraw(violations, [summary.violations, changes], () => drawViolations(summary, granter));
    redraw(grants, changes, () => drawGrants(summary, granter));
    // Their rows move on, so they wait while one is in use.
    const isHeld = arriving.length > 0 && (hasSelection(latest) || latest.matches(":has(.events:hover, [open])"));
    latest.classList.toggle("held", isHeld);
    if (!isHeld) redraw(latest, arriving, () => drawLatest(arriving));
    if (!hasSelection(timeline)) redraw(timeline, summary.events, () => drawTimeline(summary, (command) => explorer.showCommand(command)));
    redraw(files, [summary.changed.calls, summary.read.calls], () => drawFiles(summary));
    redraw(hosts, summary.hosts, () => drawHosts(summary.hosts));
    redraw(coverage, [session.coverage, session.caveats], () => drawCoverage(session, origin));
  }

  return { element, show };
}

/** @param {Element} part */
function hasSelection(part) {
  const selection = getSelection();
  return selection?.isCollapsed === false && part.contains(selection.anchorNode);
}

/** @param {FenceEvent[]} events */
function drawLatest(events) {
  if (!events.length) return [];
  const rows = events.toReversed().map((event) => eventRow("latest", event));
  return [el("h2", "", "Latest events", el("span", "paused faint", " paused while you look")), el("div", "card", el("ol", "events", ...rows))];
}
