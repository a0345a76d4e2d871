// The violations, one card for each rule.

import { badge, codeLines, el, fold, summarised } from "./dom.js";
import { OUTCOMES, baseName, clock, commandLine, counted, figure, subject, sum } from "./words.js";

const FINDINGS_IN_SIGHT = 3;

/** @param {Summary["violations"]} violations */
export function drawViolations({ rules, ungrouped }) {
  if (!rules.length) return [];
  const wentThrough = (/** @type {RuleGroup} */ group) => Number(Boolean(group.outcomes.allowed));
  return [
    el("h2", "", "Violations"),
    ...rules.toSorted((a, b) => wentThrough(b) - wentThrough(a)).map(ruleCard),
    ungrouped > 0 && summarised(`${counted(ungrouped, "more violation")} of other rules: search the events for them.`),
  ];
}

/** @param {RuleGroup} group */
function ruleCard({ rule, outcomes, findings, left_out }) {
  const rows = (/** @type {number} */ from, /** @type {number} */ to) =>
    el("div", "", ...findings.slice(from, to).map((finding, index) => findingRow(rule, finding, from + index)));
  const further = findings.length - FINDINGS_IN_SIGHT;
  return el(
    "article",
    "card rule",
    el(
      "header",
      "",
      el("h3", "", rule),
      el("p", "", findings[0]?.event.reason),
      el("span", "count", counted(sum(Object.values(outcomes)), "violation")),
    ),
    rows(0, FINDINGS_IN_SIGHT),
    further > 0 && fold(`rule ${rule}`, false, [`${figure(further)} more`], () => rows(FINDINGS_IN_SIGHT, Infinity)),
    left_out > 0 && summarised(`${counted(left_out, "more violation")} of this rule: search the events for them.`),
  );
}

/**
 * @param {string} rule
 * @param {Finding} finding
 * @param {number} index
 */
function findingRow(rule, finding, index) {
  const { event, count } = finding;
  const heading = [
    badge(event.outcome === "allowed" ? "bad" : "plain", OUTCOMES[event.outcome].word),
    el("code", "act", el("span", "faint", `${event.kind} `), subject(event)),
    count > 1 && el("span", "count", `×${figure(count)}`),
  ];
  const row = fold(`finding ${index} ${rule}`, index === 0, heading, () => findingFacts(finding));
  row.className = "finding";
  return row;
}

/** @param {Finding} finding */
function findingFacts({ event, chain, command }) {
  const when = [clock(event.time) && `at ${clock(event.time)}`, event.line && `in ${event.file}, line ${event.line}`];
  const call = [`${event.op}: ${event.result}`, ...when].filter(Boolean).join(" ");
  /** @type {[string, Content][]} */
  const facts = [
    ["Result", el("span", "", `${OUTCOMES[event.outcome].sentence} `, el("span", "faint", `(${call})`))],
    [`Command ${event.command}`, event.command !== undefined && (command ? codeLines(command) : "Its text is not listed.")],
    ["Processes", chain && processChain(chain)],
    ["To allow it", event.hint && el("div", "hint", codeLines(event.hint))],
  ];
  return el("dl", "", ...facts.flatMap(([term, fact]) => (fact ? [el("dt", "", term), el("dd", "", fact)] : [])));
}

/** @param {NonNullable<Finding["chain"]>} chain */
function processChain({ links, cut }) {
  const steps = links.map(({ pid, exe, argv }) =>
    el("li", { title: argv ? commandLine(argv) : exe }, el("code", "", baseName(exe) || "?"), el("span", "faint", ` ${pid}`)),
  );
  return el("ol", "chain", cut && el("li", "", "…"), ...steps);
}
