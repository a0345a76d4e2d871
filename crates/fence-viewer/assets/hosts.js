// The hosts contacted or refused.

import { badge, el, fold, summarised } from "./dom.js";
import { OUTCOMES, counted, figure } from "./words.js";

const PEERS_IN_SIGHT = 12;
/** @type {Record<string, string>} */
const REACHED = { connect: "contacted", listen: "listened", dns: "looked up", http: "requested" };

/** @param {Summary["hosts"]} hosts */
export function drawHosts({ peers, left_out }) {
  const rank = (/** @type {Peer} */ peer) => ["violation", "allow", "quiet"].indexOf(peer.verdict);
  const sorted = peers.toSorted(([a], [b]) => rank(a) - rank(b));
  const list = (/** @type {[Peer, number][]} */ some) => el("ul", "peers", ...some.map(peerRow));
  const others = sorted.slice(PEERS_IN_SIGHT);
  return [
    el("h2", "", "Network"),
    el(
      "div",
      "card",
      peers.length ? list(sorted.slice(0, PEERS_IN_SIGHT)) : el("p", "empty", "No host was contacted or refused."),
      others.length > 0 && fold("hosts", false, [`${figure(others.length)} more`], () => list(others)),
      left_out > 0 && summarised(`${counted(left_out, "call")} to further hosts: search the events for them.`),
    ),
  ];
}

/** @param {[Peer, number]} entry */
function peerRow([{ kind, host, target, verdict, outcome, own }, calls]) {
  const isReached = outcome === "allowed" && verdict !== "violation";
  const notes = [
    host !== target && kind !== "http" && host,
    !isReached && kind !== "connect" && kind,
    own && "the session’s own",
    verdict === "quiet" && "routine",
  ];
  return el(
    "li",
    { "data-key": [kind, host, target, verdict, outcome].join(" ") },
    badge(verdict === "violation" ? "bad" : "plain", isReached ? (REACHED[kind] ?? kind) : OUTCOMES[outcome].word),
    el("span", "", el("code", "", target), " ", el("bdi", "faint", notes.filter(Boolean).join(" · "))),
    el("span", "count", `×${figure(calls)}`),
  );
}
