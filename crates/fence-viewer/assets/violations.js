// The violations, one card for each rule.

import { badge, codeLines, el, fold, summarised } from "./dom.js";
import { allowButtons, entryLines } from "./grants.js";
import { OUTCOMES, baseName, clock, commandLine, counted, figure, subject, sum } from "./words.js";

const FINDINGS_IN_SIGHT = 3;
const OFFERS_IN_SIGHT = 8;

/**
 * @param {Summary} summary
 * @param {Granter | null} granter
 */
export function drawViolations({ violations: { rules, ungrouped }, grants }, granter) {
  if (!rules.length) return [];
  const wentThrough = (/** @type {RuleGroup} */ group) => Number(Boolean(group.outcomes.allowed));
  return [
    el("h2", "", "Violations"),
    ...rules.toSorted((a, b) => wentThrough(b) - wentThrough(a)).map((group) => ruleCard(group, grants.listed, granter)),
    ungrouped > 0 && summarised(`${counted(ungrouped, "more violation")} of other rules: search the events for them.`),
  ];
}

/**
 * @param {RuleGroup} group
 * @param {Grant[]} grants
 * @param {Granter | null} granter
 */
function ruleCard({ rule, outcomes, findings, left_out }, grants, granter) {
  const asks = findings.map(({ event }) => entryLines(event.grantable ?? {}).join());
  // The first of each like refusal has the buttons, and the newest of those stay in sight.
  const offers = granter ? [...findings.keys()].filter((index) => asks[index] && asks.indexOf(asks[index] ?? "") === index) : [];
  const isInSight = (/** @type {number} */ index) => index < FINDINGS_IN_SIGHT || offers.slice(-OFFERS_IN_SIGHT).includes(index);
  const row = (/** @type {Finding} */ finding, /** @type {number} */ index) =>
    el(
      "div",
      { "data-key": `finding ${finding.event.seq}` },
      findingRow(rule, finding, index),
      granter && offers.includes(index) && allowButtons(finding.event, grants, granter),
    );
  const rows = (/** @type {boolean} */ inSight) =>
    el("div", "", ...findings.map((finding, index) => isInSight(index) === inSight && row(finding, index)));
  const further = findings.filter((_, index) => !isInSight(index)).length;
  return el(
    "article",
    { class: "card rule", "data-key": `card ${rule}` },
    el(
      "header",
      "",
      el("h3", "", rule),
      el("p", "", findings[0]?.event.reason),
      el("span", "count", counted(sum(Object.values(outcomes)), "violation")),
    ),
    rows(true),
    further > 0 && fold(`rule ${rule}`, false, [`${figure(further)} more`], () => rows(false)),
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
    ["To allow it", event.hint && el("div", "hint", codeLines(event.hint.replace(` # warning: ${event.warning}`, "")))],
    ["Warning", event.warning && el("strong", "warning", event.warning)],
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
