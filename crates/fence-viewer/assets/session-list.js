// The daemon's sessions, filtered by label and kept up to date.

import { pause } from "./api.js";
import { badge, el, redraw } from "./dom.js";
import { verdictOf } from "./verdict.js";
import { dateAndTime, figure, messageOf } from "./words.js";

const LIST_PERIOD_MS = 1500;
const SESSIONS_IN_SIGHT = 200;

export class SessionList {
  #labels = el("input", { id: "labels", type: "search", "aria-label": "Filter sessions by label", placeholder: "Filter by label: key=value" });
  #list = el("div", { id: "sessions" });
  #problem = el("div", { role: "alert" });
  /** @type {Session[] | null} */
  #sessions = null;
  #chosen = "";
  #round = new AbortController();
  element = el("nav", { "aria-label": "Sessions" }, this.#labels, this.#problem, this.#list);

  /**
   * @param {import("./api.js").Api} api
   * @param {AbortSignal} signal
   * @param {(sessions: Session[]) => void} onUnfiltered Called with each list that no label narrows.
   */
  async follow(api, signal, onUnfiltered) {
    this.#labels.addEventListener("input", () => this.refresh());
    signal.addEventListener("abort", () => this.refresh());
    while (!signal.aborted) {
      const round = (this.#round = new AbortController()).signal;
      const labels = this.#labels.value.trim();
      let problem = "";
      try {
        const isWhole = labels.split(/\s+/).every((label) => label.includes("="));
        this.#sessions = await api.sessions(isWhole ? labels : "", round);
        if (!isWhole) this.#sessions = this.#sessions.filter((session) => hasLabelsLike(session, labels));
        this.#sessions.sort(liveThenNewest);
        this.#draw();
        if (!labels) onUnfiltered(this.#sessions);
      } catch (error) {
        problem = round.aborted ? "" : messageOf(error);
      }
      redraw(this.#problem, problem, () => [problem && el("p", "notice warn", problem)]);
      await pause(LIST_PERIOD_MS, round);
    }
  }

  refresh() {
    this.#round.abort();
  }

  /** @param {string} id */
  choose(id) {
    this.#chosen = id;
    this.#draw();
  }

  #draw() {
    if (!this.#sessions) return;
    const total = this.#sessions.length;
    const shown = this.#sessions.slice(0, SESSIONS_IN_SIGHT).map((session) => ({ ...session, events: 0 }));
    const none = this.#labels.value.trim() ? "No session has these labels." : "No sessions.";
    redraw(this.#list, [shown, total, none, this.#chosen], () => [
      total ? el("ul", "", ...shown.map((session) => sessionLink(session, this.#chosen))) : el("p", "empty", none),
      total > shown.length && el("p", "empty", `${figure(shown.length)} of ${figure(total)}. A label narrows the list.`),
    ]);
  }
}

/**
 * For a filter that is still being typed.
 * @param {Session} session
 * @param {string} typed
 */
function hasLabelsLike(session, typed) {
  const labels = Object.entries(session.labels).map(([key, value]) => `${key}=${value}`);
  return typed.split(/\s+/).every((word) => !word || labels.some((label) => label.includes(word)));
}

/**
 * @param {Session} a
 * @param {Session} b
 */
function liveThenNewest(a, b) {
  return Number(a.state === "ended") - Number(b.state === "ended") || b.started.localeCompare(a.started);
}

/**
 * @param {Session} session
 * @param {string} chosen
 */
function sessionLink(session, chosen) {
  const { id, name, state, started, labels } = session;
  const { tone, title } = verdictOf(session);
  const link = el(
    "a",
    { href: `#${new URLSearchParams({ session: id })}`, "data-key": id, "aria-current": String(id === chosen) },
    el("strong", "", name ?? id),
    badge(tone, title),
    el("span", `state faint ${state}`, `${state} · ${dateAndTime(started)}`),
    el("span", "names", ...Object.entries(labels).map(([key, value]) => el("code", "label", `${key}=${value}`))),
  );
  return el("li", "", link);
}
