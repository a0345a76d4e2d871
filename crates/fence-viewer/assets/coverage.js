// How well each rule held in this session.

import { badge, el } from "./dom.js";

/** From the weakest. @type {[Coverage, Tone, string][]} */
const LEVELS = [
  ["detected", "warn", "A forbidden act is recorded, but not stopped."],
  ["killed", "plain", "A forbidden act is refused where it can be. If it is not, the process dies as the call returns."],
  ["prevented", "good", "A forbidden act has no effect."],
];

/**
 * @param {Session} session
 * @param {Provenance} origin
 */
export function drawCoverage({ coverage, caveats, withheld_env }, origin) {
  const levels = LEVELS.map(([level, tone, meaning]) => {
    const rules = Object.keys(coverage).filter((rule) => coverage[rule] === level);
    return rules.length > 0 && coverageRow(badge(tone, level), meaning, rules);
  });
  const unknown = origin.file ? "A log or recording does not say how its rules were enforced." : "No rule is listed.";
  return [
    el("h2", "", "Coverage"),
    el(
      "div",
      "card",
      ...(levels.some(Boolean) ? levels : [el("p", "empty", unknown)]),
      ...caveats.map(({ rule, text }) => coverageRow(badge("warn", "caveat"), text, [rule])),
      withheld_env.length > 0 &&
        coverageRow(badge("plain", "withheld"), "These variables were kept from the agent.", withheld_env),
    ),
  ];
}

/**
 * @param {HTMLElement} mark
 * @param {string} meaning
 * @param {string[]} names
 */
function coverageRow(mark, meaning, names) {
  const list = el("ul", "names", ...names.map((name) => el("li", "", el("code", "label", name))));
  return el("div", "level", mark, el("div", "", el("p", "", meaning), list));
}
