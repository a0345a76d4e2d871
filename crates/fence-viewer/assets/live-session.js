// One session on the live page: redrawn as its events arrive, with buttons to freeze and kill it.

import { pause } from "./api.js";
import { button, el, fill, redraw } from "./dom.js";
import { sessionView } from "./session-view.js";
import { messageOf } from "./words.js";

const LEAST_REST_MS = 250;
/** Labels and counts can change with no event. */
const LONGEST_WAIT_MS = 10_000;
const RETRY_MS = 2000;

/**
 * Shows the session in `parent` until `signal` aborts.
 * @param {import("./api.js").Api} api
 * @param {string} id
 * @param {HTMLElement} parent
 * @param {AbortSignal} signal
 */
export async function followSession(api, id, parent, signal) {
  const controls = el("div", "controls");
  const staleness = el("div", { role: "alert" });
  const refusal = el("div", { role: "alert" });
  const open = (/** @type {Filter} */ filter) => api.cursor(id, filter, signal);
  const view = sessionView({ open, leftOut: 0, file: null, live: true }, controls);
  const loading = el("p", "empty", "Reading the record…");
  fill(parent, staleness, refusal, loading);

  let wait = new AbortController();
  signal.addEventListener("abort", () => wait.abort());

  /** @param {"freeze" | "thaw" | "kill"} action */
  async function act(action) {
    const problem = await api.act(id, action).catch(messageOf);
    fill(refusal, problem ? el("p", "notice bad", `Could not ${action} the session. ${problem}`) : null);
    wait.abort();
  }

  while (!signal.aborted) {
    const waiting = (wait = new AbortController()).signal;
    try {
      const began = performance.now();
      const summary = await api.summary(id, signal);
      const { session } = summary;
      view.show(summary);
      loading.replaceWith(view.element);
      fill(staleness);
      redraw(controls, session.state, () => (api.isReadOnly ? [] : sessionControls(session, act)));
      // A large summary is asked for less often, which leaves the daemon and the tab mostly idle.
      await pause(Math.max(LEAST_REST_MS, 2 * (performance.now() - began)), waiting);
      const patience = AbortSignal.any([waiting, AbortSignal.timeout(LONGEST_WAIT_MS)]);
      await api.nextEvent(session.id, summary.last_seq, patience).catch(() => pause(RETRY_MS, patience));
    } catch (error) {
      loading.hidden = true;
      const caution = view.element.isConnected ? " What follows may be out of date." : "";
      fill(staleness, el("p", "notice warn", messageOf(error) + caution));
      await pause(RETRY_MS, waiting);
    }
  }
}

/**
 * @param {Session} session
 * @param {(action: "freeze" | "thaw" | "kill") => void} act
 */
function sessionControls({ id, name, state }, act) {
  if (state === "ended") return [];
  const isFrozen = state === "frozen";
  const question = el(
    "dialog",
    { "aria-labelledby": "kill-question" },
    el("h2", { id: "kill-question" }, "Kill ", el("bdi", "", name ?? id), "?"),
    el("p", "", "Every process of the session ends at once. Its record stays."),
    el(
      "div",
      "controls",
      button("", "Cancel", () => question.close()),
      button({ id: "confirm-kill", class: "danger" }, "Kill session", () => {
        question.close();
        act("kill");
      }),
    ),
  );
  return [
    button({ id: "freeze", "data-key": "freeze" }, isFrozen ? "Thaw" : "Freeze", () => act(isFrozen ? "thaw" : "freeze")),
    button({ id: "kill", class: "danger", "data-key": "kill" }, "Kill", () => question.showModal()),
    question,
  ];
}
