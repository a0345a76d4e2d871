// Numbers, times and events in words.

const NUMBERS = new Intl.NumberFormat("en");

/** @param {number} count */
export function figure(count) {
  return NUMBERS.format(count);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number[]} counts */
export function sum(counts) {
  return counts.reduce((total, count) => total + count, 0);
}

/**
 * Milliseconds since 1970, with their fraction. Zero means that the time is not known.
 * @param {string | number} time
 */
export function millis(time) {
  if (typeof time === "number") return time;
  return Date.parse(`${time.slice(0, 19)}Z`) + Number(`0${time.slice(19, -1)}`) * 1000;
}

/** @param {string | number} time */
export function clock(time) {
  return millis(time) ? new Date(millis(time)).toISOString().slice(11, 23) : "";
}

/** @param {string} time */
export function dateAndTime(time) {
  // A log of `strace -t` has only the time of day, in its own zone.
  if (time.startsWith("1970-")) return millis(time) >= 1000 ? `${time.slice(11, 19)}, by the log’s clock` : "";
  return `${time.slice(0, 10)} ${time.slice(11, 19)} UTC`;
}

/** @param {number} span In milliseconds. */
export function duration(span) {
  if (span < 999.5) return `${Math.round(span)} ms`;
  if (span < 60e3) return `${(span / 1e3).toFixed(1)} s`;
  const minutes = Math.floor(span / 60e3);
  if (minutes < 60) return `${minutes} min ${Math.floor(span / 1e3) % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/**
 * As one would type it to a shell.
 * @param {string[]} argv
 */
export function commandLine(argv) {
  const isPlain = /^[\p{L}\p{N}_\-+=%@:,./…]+$/u;
  return argv.map((word) => (isPlain.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}

/**
 * @param {string} text
 * @param {number} most
 */
export function clipped(text, most) {
  return text.length > most ? `${text.slice(0, most)}… (${figure(text.length - most)} more characters)` : text;
}

/** @param {string} path */
export function baseName(path) {
  return path.slice(path.lastIndexOf("/") + 1);
}

/**
 * What an event was aimed at.
 * @param {FenceEvent} event
 */
export function subject({ kind, op, target, argv, from, host, status }) {
  if (kind === "exec") return argv?.length ? commandLine(argv) : target;
  if (["command", "session", "exit", "lost"].includes(kind)) {
    return [kind !== "exit" && op, target, status !== undefined && `status ${status}`].filter(Boolean).join(" ");
  }
  if (kind === "http") return status === undefined ? target : `${target} → ${status}`;
  if (from) return `${from} → ${target}`;
  return host && host !== target ? `${target} (${host})` : target;
}

/**
 * What came of a forbidden act: a word, a phrase that follows a count, and a sentence.
 * @type {Record<Outcome, { word: string, phrase: string, sentence: string }>}
 */
export const OUTCOMES = {
  allowed: { word: "not stopped", phrase: "went through", sentence: "The call went through" },
  killed: { word: "killed", phrase: "ended in a killed process", sentence: "fence killed the process" },
  blocked: { word: "blocked", phrase: "blocked", sentence: "fence refused the call" },
  failed: { word: "failed", phrase: "failed without fence’s help", sentence: "The call failed by itself" },
};

/** From the most worrying. @type {Outcome[]} */
export const OUTCOME_ORDER = ["allowed", "killed", "blocked", "failed"];

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
