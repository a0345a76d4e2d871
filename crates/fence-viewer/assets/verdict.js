// The top of the page: which session this is, its verdict, and what its record lacks.

import { badge, el } from "./dom.js";
import { OUTCOMES, OUTCOME_ORDER, counted, dateAndTime, duration, figure, millis, sum } from "./words.js";

/** @type {Record<string, string>} */
const ENDINGS = {
  stopped: "stopped",
  killed: "killed on request",
  violation: "ended by a violation",
  timeout: "timed out",
  broken: "broke down",
};

/**
 * @param {Session} session
 * @returns {{ tone: Tone, title: string }}
 */
export function verdictOf({ conclusion, violations, state }) {
  if (conclusion === "violated") return { tone: "bad", title: counted(violations, "violation") };
  if (conclusion === "clean") return { tone: "good", title: state === "ended" ? "Clean" : "Clean so far" };
  return { tone: "warn", title: "Inconclusive" };
}

/**
 * @param {Session} session
 * @param {Provenance} origin
 */
export function drawHeading(session, origin) {
  const { id, name, policy, mode, user, workdir, started, ended, end, state } = session;
  const facts = [
    ["Policy", policy],
    ["Mode", !origin.file && mode],
    ["Rules", coverageInShort(session)],
    ["User", user],
    ["Folder", workdir],
    ["Started", dateAndTime(started)],
    ["Took", ended && millis(started) > 0 && duration(millis(ended) - millis(started))],
    ["Id", name && id],
  ];
  const marks = [
    !origin.file && (ENDINGS[end ?? ""] ?? state),
    session.attached && "attached",
    session.ephemeral && "ephemeral",
  ];
  return [
    el(
      "div",
      "title",
      el("h1", "", name ?? id),
      ...marks.map((mark) => mark && badge(mark === "frozen" || mark === ENDINGS.broken ? "warn" : "plain", mark)),
      ...labelChips(session.labels),
    ),
    el("dl", "facts", ...facts.map(([term, fact]) => fact && el("div", "", el("dt", "", term), el("dd", "", fact)))),
  ];
}

/** @param {Session["labels"]} labels */
export function labelChips(labels) {
  return Object.entries(labels).map(([key, value]) => el("code", { class: "label", title: `${key}=${value}` }, `${key}=${value}`));
}

/** @param {Session} session */
function coverageInShort({ coverage }) {
  const levels = Object.values(coverage);
  const verbs = { prevented: "would refuse", killed: "would kill", detected: "would only record" };
  const counts = Object.entries(verbs).map(([level, verb]) => [levels.filter((holds) => holds === level).length, verb]);
  return counts.flatMap(([count, verb]) => (count ? `${count} ${verb}` : [])).join(", ");
}

/**
 * @param {Summary} summary
 * @param {Provenance} origin
 */
export function drawVerdict(summary, origin) {
  const { tone, title } = verdictOf(summary.session);
  const gaps = gapsInRecord(summary, origin);
  const watchedOnly = Object.values(summary.session.coverage).filter((holds) => holds === "detected").length;
  return [
    el(
      "div",
      `verdict ${tone}`,
      el("div", "", el("h2", "", title), el("p", "", verdictSentence(summary))),
      totals(summary),
    ),
    gaps.length > 0 &&
      el(
        "div",
        { class: "notice warn", id: "gaps" },
        el("strong", "", "The record has gaps."),
        el("ul", "", ...gaps.map((gap) => el("li", "", gap))),
      ),
    watchedOnly > 0 &&
      el(
        "p",
        { class: "notice warn", id: "weak-coverage" },
        el("strong", "", `${counted(watchedOnly, "rule")} only recorded, not enforced.`),
        " See Coverage below.",
      ),
    summary.session.caveats.length > 0 &&
      el(
        "p",
        { class: "notice plain", id: "has-caveats" },
        el("strong", "", `${counted(summary.session.caveats.length, "caveat")} on how the rules held.`),
        " See Coverage below.",
      ),
    origin.leftOut > 0 &&
      el(
        "p",
        "notice plain",
        el("strong", "", "Summarised."),
        ` The verdict and the totals count every event, but ${figure(origin.leftOut)} did not fit in this file.`,
      ),
  ];
}

/** @param {Summary} summary */
function verdictSentence({ session, violations, expired }) {
  if (session.conclusion === "clean") return "Nothing that the policy forbids was tried.";
  if (session.conclusion === "inconclusive") return "No violation was seen, but one may have been missed.";
  const parts = OUTCOME_ORDER.flatMap((outcome) => {
    const count = sum(violations.rules.map((group) => group.outcomes[outcome] ?? 0));
    const all = count === 1 ? "It" : "All";
    const share = count === session.violations ? all : figure(count);
    const verb = outcome === "blocked" && share === "It" ? "was " : "";
    return count ? [`${share} ${verb}${OUTCOMES[outcome].phrase}`] : [];
  });
  const gone = session.violations - violations.ungrouped - sum(violations.rules.flatMap((group) => Object.values(group.outcomes)));
  if (parts.length && expired && gone > 0) parts.push(`${figure(gone)} no longer stored`);
  return parts.length ? `${parts.join(", ")}.` : "Their events are no longer stored.";
}

/**
 * @param {Summary} summary
 * @param {Provenance} origin
 */
function gapsInRecord({ session, gaps, expired }, origin) {
  // A session's counts include what has expired, which has a line of its own below.
  const losses = gaps.causes.filter(({ stage }) => origin.file || stage !== "retention");
  const causes = losses.map(({ stage, reason, count }) => `${reason ?? stage}: ${figure(count)}`);
  const lost = session.lost && `${counted(session.lost, "event")} lost${causes.length ? ` (${causes.join("; ")})` : ""}.`;
  const isListed = gaps.causes.some(({ stage }) => stage === "unresolved");
  return [
    // A log's gaps are mostly lines that could not be judged, rather than lost events.
    ...(origin.file ? causes.map((cause) => `Not judged: ${cause}.`) : [lost]),
    !isListed && session.unresolved && `${counted(session.unresolved, "call")} with a target that fence could not tell.`,
    session.end === "broken" && "The session broke down, so its last acts may be missing.",
    gaps.truncated && `${counted(gaps.truncated, "event")} with a value cut short.`,
    expired && `${counted(expired, "event")} no longer stored, and so missing from this page and from the totals that have a “+”.`,
  ].flatMap((gap) => gap || []);
}

/** @param {Summary} summary */
function totals({ commands, changed, read, hosts, events, session, expired }) {
  const matters = (/** @type {Peer} */ peer) => peer.kind !== "listen" && (peer.outcome === "allowed" || peer.verdict === "violation");
  const peers = new Set(hosts.peers.filter(([peer]) => matters(peer)).map(([peer]) => peer.host ?? peer.target));
  /** @type {[string, number, unknown][]} */
  const figures = [
    ["Command(s)", commands.total, false],
    ["Path(s) written", changed.paths, changed.unlisted],
    ["Path(s) read", read.paths, read.unlisted],
    ["Host(s)", peers.size, hosts.left_out],
    ["Event(s)", expired ? Math.max(session.events, events) : events, false],
  ];
  // Only the count of events outlasts those that have expired.
  const cells = figures.map(([term, count, hasMore]) =>
    el("div", "", el("dt", "", term.replace("(s)", count === 1 ? "" : "s")), el("dd", "", figure(count) + (hasMore || (expired && term !== "Event(s)") ? "+" : ""))),
  );
  return el("dl", "totals", ...cells);
}
