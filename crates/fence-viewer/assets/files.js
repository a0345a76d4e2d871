// The files written and read, as two folding trees.

import { badge, el, fold, summarised } from "./dom.js";
import { counted, figure } from "./words.js";

/** A folder opens by itself only if it holds no more names than this. */
const FEW_NAMES = 10;

/** @param {Summary} summary */
export function drawFiles({ changed, read }) {
  return [el("h2", "", "Files"), el("div", "columns", fileTree("Written", changed), fileTree("Read", read))];
}

/**
 * @param {string} title
 * @param {FileNode} root
 */
function fileTree(title, root) {
  return el(
    "div",
    { class: "card tree", id: `files-${title.toLowerCase()}` },
    el("h3", "", title),
    root.children ? folderList(title, root, "/") : el("p", "empty", "None."),
    root.unlisted ? summarised(`${counted(root.unlisted, "call")} on further paths are counted by folder.`) : null,
  );
}

/**
 * @param {string} key Names the folder among all that fold.
 * @param {FileNode} folder
 * @param {string} prefix
 * @returns {HTMLElement}
 */
function folderList(key, folder, prefix) {
  const entries = Object.entries(folder.children ?? {});
  const rank = (/** @type {FileNode} */ node) => (node.violations ? 0 : 2) + (node.children ? 0 : 1);
  entries.sort(([, a], [, b]) => rank(a) - rank(b));
  const unlistedHere = entries.reduce((rest, [, node]) => rest - (node.unlisted ?? 0), folder.unlisted ?? 0);
  return el(
    "ul",
    "",
    ...entries.map(([name, node]) => el("li", "", fileEntry(key, prefix + name, node, entries.length === 1))),
    unlistedHere > 0 && el("li", "leaf faint", `and ${counted(unlistedHere, "call")} on paths not listed`),
  );
}

/**
 * @param {string} parentKey
 * @param {string} name
 * @param {FileNode} node
 * @param {boolean} isAlone
 * @returns {HTMLElement}
 */
function fileEntry(parentKey, name, node, isAlone) {
  const children = Object.entries(node.children ?? {});
  const [only] = children;
  if (only && children.length === 1 && only[1].calls === node.calls) {
    return fileEntry(parentKey, `${name}/${only[0]}`, only[1], isAlone);
  }
  const forbidden = node.violations ? badge("bad", counted(node.violations, "violation")) : null;
  if (!children.length && !node.unlisted) {
    const repeats = node.calls > 1 && el("span", "count", `×${figure(node.calls)}`);
    return el("div", { class: "leaf", "data-key": name }, el("code", "", name), forbidden, repeats);
  }
  const key = `${parentKey}/${name}`;
  const count = el("span", { class: "count", title: counted(node.calls, "call") }, figure(node.paths) + (node.unlisted ? "+" : ""));
  const opens = children.length <= FEW_NAMES && (isAlone || Boolean(node.violations) || parentKey === "Written");
  return fold(key, opens, [el("code", "", `${name}/`), forbidden, count], () => folderList(key, node, ""));
}
