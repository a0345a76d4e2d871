// Builds elements. Every string passes through `visible` and becomes a text node, never markup.

import { behaviours, patchChildren, whenStill } from "./patch.js";

const UNSEEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
/** @type {Record<string, string>} */
const SHORT_ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/**
 * Spells out control codes, marks that reorder text, and characters with no width.
 * @param {string} text
 */
export function visible(text) {
  return text.replace(UNSEEN, (mark) => SHORT_ESCAPES[mark] ?? `\\u{${mark.codePointAt(0)?.toString(16)}}`);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Record<string, string>} attributes A string stands for the class.
 * @param {...Content} content
 */
export function el(tag, attributes = "", ...content) {
  const element = document.createElement(tag);
  const named = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(named)) {
    if (name !== "class" || value) element.setAttribute(name, visible(value));
  }
  return fill(element, ...content);
}

/**
 * Replaces what an element holds.
 * @template {Element} Parent
 * @param {Parent} parent
 * @param {...Content} content
 */
export function fill(parent, ...content) {
  parent.replaceChildren(...nodesOf(content));
  return parent;
}

/** @param {Content[]} content */
function nodesOf(content) {
  return content.flatMap((part) => (part ? [typeof part === "string" ? new Text(visible(part)) : part] : []));
}

/**
 * Text that may rightly have several lines, such as a script.
 * @param {string} text
 */
export function codeLines(text) {
  return el("code", "lines", ...text.trimEnd().split("\n").map((line) => el("span", "", line)));
}

/**
 * @param {Tone} tone
 * @param {string} word
 */
export function badge(tone, word) {
  return el("span", `badge ${tone}`, word);
}

/**
 * Says that something is given in short.
 * @param {string} text
 */
export function summarised(text) {
  return el("p", "summarised", badge("warn", "Summarised"), " ", text);
}

/**
 * @param {string | Record<string, string>} attributes
 * @param {string} label
 * @param {() => void} action
 */
export function button(attributes, label, action) {
  const element = el("button", attributes, label);
  element.type = "button";
  behaviours.set(element, action);
  element.addEventListener("click", () => behaviours.get(element)?.());
  return element;
}

/** What the reader has opened or closed, by key, so that a redraw keeps it. @type {Map<string, boolean>} */
export const folds = new Map();

/**
 * A part that opens and closes. Its body is built when it first opens.
 * @param {string} key
 * @param {boolean} openAtFirst
 * @param {Content[]} heading
 * @param {() => Node} body
 */
export function fold(key, openAtFirst, heading, body) {
  const details = el("details", "", el("summary", { "data-key": key }, ...heading));
  const build = () => details.open && details.children.length === 1 && details.append(behaviours.get(details)?.() ?? "");
  behaviours.set(details, body);
  details.open = folds.get(key) ?? openAtFirst;
  build();
  details.addEventListener("toggle", () => {
    if (details.isConnected && details.open !== (folds.get(key) ?? openAtFirst)) folds.set(key, details.open);
    build();
  });
  return details;
}

/** @type {WeakMap<Element, string>} */
const drawnFrom = new WeakMap();

/**
 * Draws `parent` again if `data` has changed, in place.
 * @param {HTMLElement} parent
 * @param {unknown} data
 * @param {() => Content[]} draw
 */
export function redraw(parent, data, draw) {
  const state = JSON.stringify(data);
  if (drawnFrom.get(parent) === state) return;
  drawnFrom.set(parent, state);
  whenStill(parent, () => patchChildren(parent, nodesOf(draw())));
}
