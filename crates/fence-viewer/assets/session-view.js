// One session's page, the same in a report and live.

import { drawCoverage } from "./coverage.js";
import { el, folds, redraw, visible } from "./dom.js";
import { eventRow } from "./event-list.js";
import { Explorer } from "./explorer.js";
import { drawFiles } from "./files.js";
import { drawHosts } from "./hosts.js";
import { drawTimeline } from "./timeline.js";
import { drawHeading, drawVerdict, verdictOf } from "./verdict.js";
import { drawViolations } from "./violations.js";

/**
 * @param {Provenance} origin
 * @param {Content} controls Shown beside the heading.
 */
export function sessionView(origin, controls) {
  folds.clear();
  const part = (/** @type {string} */ id) => el("section", { id });
  const heading = el("div", { id: "heading" });
  const verdict = part("verdict");
  const violations = part("violations");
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
    latest,
    timeline,
    files,
    hosts,
    coverage,
    explorer.element,
  );

  /** @param {Summary} summary */
  function show(summary) {
    const { session } = summary;
    const arriving = origin.live && session.state !== "ended" ? summary.latest : [];
    document.title = visible(`${verdictOf(session).title} · ${session.name ?? session.id} · fence`);
    redraw(heading, [session.state, session.end, session.labels], () => drawHeading(session, origin));
    redraw(verdict, [session, summary.events], () => drawVerdict(summary, origin));
    redraw(violations, summary.violations, () => drawViolations(summary.violations));
    redraw(latest, arriving, () => drawLatest(arriving));
    redraw(timeline, summary.events, () => drawTimeline(summary, (command) => explorer.showCommand(command)));
    redraw(files, [summary.changed.calls, summary.read.calls], () => drawFiles(summary));
    redraw(hosts, summary.hosts, () => drawHosts(summary.hosts));
    redraw(coverage, [session.coverage, session.caveats], () => drawCoverage(session, origin));
    explorer.catchUp();
  }

  return { element, show };
}

/** @param {FenceEvent[]} events */
function drawLatest(events) {
  if (!events.length) return [];
  const rows = events.toReversed().map((event) => eventRow("latest", event));
  return [el("h2", "", "Latest events"), el("div", "card", el("ol", "events", ...rows))];
}
