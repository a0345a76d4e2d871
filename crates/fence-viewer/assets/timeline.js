// The agent's commands on one axis of time, under a strip of the session's activity.

import { badge, button, el, fold, summarised } from "./dom.js";
import { counted, duration, figure, millis } from "./words.js";

const COMMANDS_IN_SIGHT = 20;

/** @typedef {{ start: number, span: number }} Axis In milliseconds. */

/**
 * @param {Summary} summary
 * @param {(command: number) => void} showEvents
 */
export function drawTimeline({ commands, activity, violations }, showEvents) {
  const { start, end } = activity;
  const axis = start && end ? { start: millis(start), span: Math.max(millis(end) - millis(start), 1) } : null;
  const refusals = violations.rules.flatMap((group) => group.findings.map((finding) => finding.event));
  const rows = (/** @type {AgentCommand[]} */ some) =>
    el("ol", "commands", ...some.map((command) => commandRow(command, axis, refusals, showEvents)));
  const { listed, total } = commands;
  const blamed = listed.filter((command) => command.violation_count).slice(0, COMMANDS_IN_SIGHT);
  const chosen = new Set([...listed.slice(0, COMMANDS_IN_SIGHT / 2), ...blamed, ...listed.slice(-COMMANDS_IN_SIGHT / 2)]);
  const stretches = runsOf(listed, (command) => chosen.has(command)).map((run) =>
    chosen.has(run[0]) ? rows(run) : fold(`commands ${run[0].number}`, false, [counted(run.length, "more command")], () => rows(run)),
  );
  return [
    el("h2", "", "Timeline"),
    el(
      "div",
      "card timeline",
      axis && activityStrip(activity, axis),
      ...(total ? stretches : [el("p", "empty", "No command was recorded.")]),
      total > listed.length && summarised(`${figure(listed.length)} of ${counted(total, "command")} are listed.`),
    ),
  ];
}

/**
 * Splits a list wherever `test` changes its answer.
 * @template Item
 * @param {Item[]} items
 * @param {(item: Item) => boolean} test
 */
function runsOf(items, test) {
  /** @type {[Item, ...Item[]][]} */
  const runs = [];
  for (const item of items) {
    const last = runs.at(-1);
    if (last && test(last[0]) === test(item)) last.push(item);
    else runs.push([item]);
  }
  return runs;
}

/**
 * @param {HTMLElement} mark
 * @param {Axis} axis
 * @param {number} from
 * @param {number} [to]
 */
function placed(mark, { start, span }, from, to) {
  const share = (/** @type {number} */ time) => Math.min(Math.max((time - start) / span, 0), 1) * 100;
  mark.style.left = `${share(from)}%`;
  if (to !== undefined) mark.style.width = `${share(to) - share(from)}%`;
  return mark;
}

/**
 * @param {Activity} activity
 * @param {Axis} axis
 */
function activityStrip({ buckets, width_ns }, axis) {
  const width = width_ns / 1e6;
  const peak = Math.max(1, ...buckets.map((bucket) => bucket.events));
  const marks = buckets.flatMap(({ events, violations, lost }, index) => {
    const from = axis.start + index * width;
    const bar = placed(el("i", { class: "bar", title: counted(events, "event") }), axis, from, from + width);
    // The root keeps a quiet stretch visible beside a flood.
    bar.style.height = `${Math.sqrt(events / peak) * 80}%`;
    return [
      events > 0 && bar,
      lost > 0 && placed(el("i", { class: "gap", title: `${counted(lost, "event")} lost` }), axis, from, from + width),
      violations > 0 && placed(el("i", { class: "dot", title: counted(violations, "violation") }), axis, from + width / 2),
    ];
  });
  const legend = (/** @type {string} */ mark, /** @type {string} */ word) => el("span", "", el("i", mark), word);
  return el(
    "div",
    "activity",
    el(
      "div",
      "legend",
      legend("bar", "activity"),
      buckets.some((bucket) => bucket.violations) && legend("dot", "violation"),
      buckets.some((bucket) => bucket.lost) && legend("gap", "events lost"),
    ),
    el(
      "div",
      "",
      el("div", { class: "track", role: "img", "aria-label": `Activity over ${duration(axis.span)}` }, ...marks),
      el("div", "ticks", el("span", "", "0"), el("span", "", duration(axis.span / 2)), el("span", "", duration(axis.span))),
    ),
  );
}

/**
 * @param {AgentCommand} command
 * @param {Axis | null} axis
 * @param {FenceEvent[]} refusals
 * @param {(command: number) => void} showEvents
 */
function commandRow(command, axis, refusals, showEvents) {
  const { number, parent, text, cwd, started, duration_ms, status, violation_count: violations } = command;
  const notes = [
    axis && duration_ms !== null && duration(duration_ms),
    status !== null && `exit ${status}`,
    command.execs && counted(command.execs, "program"),
    command.reads && counted(command.reads, "read"),
    command.writes && counted(command.writes, "write"),
    command.connects && counted(command.connects, "connection"),
    parent !== null && `within ${parent}`,
  ];
  const title = `Show the events of this command${cwd ? `, run in ${cwd}` : ""}`;
  const dots = refusals.filter((event) => event.command === number);
  return el(
    "li",
    { class: violations ? "blamed" : "", "data-key": `row ${number}` },
    el(
      "div",
      "command",
      el("span", "number", String(number)),
      button({ class: "link", title, "data-key": `command ${number}` }, command.inner ?? (text || "(no text)"), () => showEvents(number)),
      el("p", "faint", violations > 0 && badge("bad", counted(violations, "violation")), notes.filter(Boolean).join(" · ")),
    ),
    axis &&
      el(
        "div",
        { class: "track", "aria-hidden": "true" },
        placed(el("i", duration_ms === null ? "span open" : "span"), axis, millis(started), millis(started) + (duration_ms ?? Infinity)),
        ...dots.map((event) => placed(el("i", "dot"), axis, millis(event.time))),
      ),
  );
}
