// One session on the live page: kept up to date as its events arrive, with the buttons that act on it.

import { choose, chosen } from "./address.js";
import { pause } from "./api.js";
import { button, el, fill, redraw } from "./dom.js";
import { entryLines } from "./grants.js";
import { sessionView } from "./session-view.js";
import { messageOf } from "./words.js";

const LEAST_REST_MS = 250;
/** Labels and counts can change with no event. */
const LONGEST_WAIT_MS = 10_000;
const RETRY_MS = 2000;

/**
 * Shows the session that the address names in `parent`, until `signal` aborts.
 * @param {import("./api.js").Api} api
 * @param {HTMLElement} parent
 * @param {import("./notices.js").Notices} notices
 * @param {AbortSignal} signal
 * @param {(id: string) => void} onFound
 */
export async function followSession(api, parent, notices, signal, onFound) {
  let id = chosen("session");
  let wait = new AbortController();
  signal.addEventListener("abort", () => wait.abort());
  notices.returns.addEventListener("change", () => wait.abort(), { signal });

  /**
   * @param {string} what
   * @param {Promise<unknown>} request
   */
  async function attempt(what, request) {
    const problem = await request.then(() => "", messageOf);
    if (!signal.aborted) notices.setPassing(problem && `Could not ${what}. ${problem}`);
    wait.abort();
  }
  const act = (/** @type {SessionAction} */ action) => attempt(`${action} the session`, api.act(id, action));
  /** @type {Granter} */
  const granter = {
    allow(entries, span, warning) {
      const allow = () => attempt("allow it", api.allow(id, entries, span));
      if (!warning) return allow();
      return ask(["Allow ", el("code", "", entryLines(entries).join(", ")), "?"], `Warning: ${warning}.`, "allow", "Allow it", allow);
    },
    withdraw: (number) => attempt("undo it", api.withdraw(id, number)),
  };

  const controls = el("div", "controls");
  const open = (/** @type {Filter} */ filter) => api.cursor(id, filter, signal);
  const view = sessionView({ open, leftOut: 0, file: null, live: true }, controls, signal);
  const loading = el("p", "empty", "Reading the record…");
  fill(parent, loading);

  while (!signal.aborted) {
    const waiting = (wait = new AbortController()).signal;
    try {
      const began = performance.now();
      const summary = await api.summary(id, signal);
      signal.throwIfAborted();
      const { session } = summary;
      // A name may pass to a newer session.
      if (id !== session.id) choose({ session: (id = session.id) });
      onFound(id);
      const mayAct = !api.isReadOnly && session.state !== "ended";
      loading.replaceWith(view.element);
      view.show(summary, mayAct ? granter : null);
      notices.setLasting("");
      redraw(controls, session.state, () => (mayAct ? sessionControls(session, act) : []));
      // A large summary is asked for less often, which leaves the daemon and the tab mostly idle.
      await pause(Math.max(LEAST_REST_MS, 2 * (performance.now() - began)), waiting);
      const patience = AbortSignal.any([waiting, AbortSignal.timeout(LONGEST_WAIT_MS)]);
      await api.nextEvent(id, summary.last_seq, patience).catch(() => pause(LEAST_REST_MS, patience));
    } catch (error) {
      if (signal.aborted) return;
      loading.hidden = true;
      notices.setLasting(messageOf(error) + (view.element.isConnected ? " This page may be out of date." : ""));
      await pause(RETRY_MS, waiting);
    }
  }
}

/**
 * @param {Session} session
 * @param {(action: SessionAction) => void} act
 */
function sessionControls({ id, name, state }, act) {
  const isFrozen = state === "frozen";
  const question = () => ["Kill ", el("bdi", "", name ?? id), "?"];
  const effect = "Every process of the session ends at once. Its record stays.";
  return [
    button({ id: "freeze", "data-key": "freeze" }, isFrozen ? "Thaw" : "Freeze", () => act(isFrozen ? "thaw" : "freeze")),
    button({ id: "kill", class: "danger", "data-key": "kill" }, "Kill", () => ask(question(), effect, "kill", "Kill session", () => act("kill"))),
  ];
}

/**
 * @param {Content[]} question
 * @param {string} effect
 * @param {string} name
 * @param {string} label
 * @param {() => void} onYes
 */
function ask(question, effect, name, label, onYes) {
  const dialog = el(
    "dialog",
    { "aria-labelledby": "question" },
    el("h2", { id: "question" }, ...question),
    el("p", "", effect),
    el(
      "div",
      "controls",
      button("", "Cancel", () => dialog.close()),
      button({ id: `confirm-${name}`, class: "danger" }, label, () => {
        dialog.close();
        onYes();
      }),
    ),
  );
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
