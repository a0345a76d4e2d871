// The changes to a session's policy, and the buttons that make one.

import { badge, button, el, summarised } from "./dom.js";
import { clock, counted } from "./words.js";

/** @type {(keyof Entries)[]} */
const LISTS = ["connect", "listen", "read", "write", "http"];

/** @param {Entries} entries */
export function entryLines(entries) {
  return LISTS.flatMap((kind) => (entries[kind] ?? []).map((entry) => `${kind} ${entry}`));
}

/**
 * The grant in force that has all these entries, unless a revoke has followed it.
 * @param {Entries} entries
 * @param {Grant[]} grants
 */
function grantFor(entries, grants) {
  const wanted = entryLines(entries);
  const names = (/** @type {Grant} */ grant) => wanted.every((line) => entryLines(grant).includes(line));
  const last = grants.findLast((grant) => !grant.end && (names(grant) || (grant.network && entries.connect)));
  return last?.revoke ? undefined : last;
}

/**
 * @param {FenceEvent} event
 * @param {Grant[]} grants
 * @param {Granter} granter
 */
export function allowButtons({ grantable, warning }, grants, granter) {
  if (!grantable) return null;
  const what = el("code", "", entryLines(grantable).join(", "));
  const given = grantFor(grantable, grants);
  if (given) return el("div", "offer", badge("good", `Allowed by grant ${given.grant}`), what);
  const offer = (/** @type {string} */ label, /** @type {string | null} */ span) =>
    button(warning ? "allow danger" : "allow", label, () => granter.allow(grantable, span, warning));
  return el("div", "offer", offer("Allow for 10 minutes", "10m"), offer("Allow for the session", null), what);
}

/**
 * @param {Summary} summary
 * @param {Granter | null} granter
 */
export function drawGrants({ grants: { listed, left_out }, session }, granter) {
  if (!listed.length) return [];
  return [
    el("h2", "", "Grants"),
    el(
      "div",
      "card",
      el("ol", "grants", ...listed.map((grant) => grantRow(grant, session, granter))),
      left_out > 0 && summarised(`${counted(left_out, "more change")}: fencectl grants lists them all.`),
    ),
  ];
}

/**
 * @param {Grant} grant
 * @param {Session} session
 * @param {Granter | null} granter
 */
function grantRow(grant, session, granter) {
  const { revoke, network, by, made, until, reaches, end } = grant;
  const holds = !end && session.state !== "ended";
  const notes = [
    `by ${by} at ${clock(made).slice(0, 8)}`,
    end ?? (until ? `until ${clock(until).slice(0, 8)}` : "for the session"),
    reaches === "later" && "paths for later calls only",
  ];
  return el(
    "li",
    { "data-key": `grant ${grant.grant}` },
    el("span", "number faint", String(grant.grant)),
    badge(holds ? (revoke ? "warn" : "good") : "plain", revoke ? "revoked" : "allowed"),
    el(
      "span",
      "what",
      el("code", "", [...(network ? ["the network"] : []), ...entryLines(grant)].join(", ")),
      " ",
      el("bdi", "faint", notes.filter(Boolean).join(" · ")),
    ),
    holds && granter && button("undo", "Undo", () => granter.withdraw(grant.grant)),
  );
}
