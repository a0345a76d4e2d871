// The daemon's sessions, searched and kept up to date.

import { addressWith, choose, chosen } from "./address.js";
import { Unanswered, pause } from "./api.js";
import { badge, button, el, redraw } from "./dom.js";
import { choice } from "./explorer.js";
import { labelChips, verdictOf } from "./verdict.js";
import { dateAndTime, messageOf } from "./words.js";

const LIST_PERIOD_MS = 1500;
const SESSIONS_AT_A_TIME = 200;
/** The names in the address that are the list's own. */
const LIST_CHOICES = ["find", "conclusion", "sessions"];

export class SessionList {
  #search = el("input", { id: "labels", type: "search", "aria-label": "Search sessions", placeholder: "Name, id or label" });
  #conclusion = choice("conclusion", "Any conclusion", ["violated", "inconclusive", "clean"]);
  #list = el("div", { id: "sessions" });
  #problem = el("div", { role: "alert" });
  /** @type {{ sessions: Session[], hasOlder: boolean } | null} */
  #found = null;
  #round = new AbortController();
  element = el("nav", { "aria-label": "Sessions" }, el("div", "search", this.#search, this.#conclusion), this.#problem, this.#list);

  constructor() {
    this.element.addEventListener("input", () => {
      choose({ find: this.#search.value, conclusion: this.#conclusion.value, sessions: "" });
      this.refresh();
    });
    this.#list.addEventListener("keydown", moveAmongLinks);
  }

  /**
   * @param {import("./api.js").Api} api
   * @param {AbortSignal} signal
   * @param {(sessions: Session[]) => void} onUnfiltered Called with each list that nothing narrows.
   */
  async follow(api, signal, onUnfiltered) {
    signal.addEventListener("abort", () => this.refresh());
    while (!signal.aborted) {
      const round = (this.#round = new AbortController()).signal;
      const filter = { search: chosen("find"), conclusion: chosen("conclusion") };
      let problem = "";
      try {
        this.#found = await api.sessions(filter, wantedSessions(), round);
        this.#found.sessions.sort(liveThenNewest);
        this.draw();
        if (!filter.search && !filter.conclusion) onUnfiltered(this.#found.sessions);
      } catch (error) {
        problem = round.aborted || error instanceof Unanswered ? "" : messageOf(error);
      }
      redraw(this.#problem, problem, () => [problem && el("p", "notice warn", problem)]);
      await pause(LIST_PERIOD_MS, round);
    }
  }

  refresh() {
    this.#round.abort();
  }

  readAddress() {
    this.#search.value = chosen("find");
    this.#conclusion.value = chosen("conclusion");
    this.draw();
    this.refresh();
  }

  draw() {
    if (!this.#found) return;
    const { sessions, hasOlder } = this.#found;
    // The list is one stop for Tab.
    const stop = sessions.find(({ id }) => id === chosen("session")) ?? sessions[0];
    const none = chosen("find") || chosen("conclusion") ? "No session matches." : "No sessions.";
    const showOlder = () => {
      choose({ sessions: String(wantedSessions() + SESSIONS_AT_A_TIME) });
      this.refresh();
    };
    const shown = sessions.map((session) => ({ ...session, events: 0 }));
    redraw(this.#list, [shown, hasOlder, location.hash], () => [
      stop ? el("ul", "", ...sessions.map((session) => sessionLink(session, session === stop))) : el("p", "empty", none),
      hasOlder && button({ id: "older" }, "Show older sessions", showOlder),
    ]);
  }
}

function wantedSessions() {
  return Math.max(Number.parseInt(chosen("sessions")) || 0, SESSIONS_AT_A_TIME);
}

/** @param {KeyboardEvent} event */
function moveAmongLinks(event) {
  const row = event.target instanceof Element ? event.target.closest("li") : null;
  const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("a")?.focus();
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
 * @param {boolean} isTabStop
 */
function sessionLink(session, isTabStop) {
  const { id, name, state, started, labels } = session;
  const { tone, title } = verdictOf(session);
  const href = addressWith({ session: id }, LIST_CHOICES);
  const link = el(
    "a",
    { href, "data-key": id, "aria-current": String(id === chosen("session")), tabindex: isTabStop ? "0" : "-1" },
    el("strong", "", name ?? id),
    badge(tone, title),
    el("span", `state faint ${state}`, `${state} · ${dateAndTime(started)}`),
    el("span", "names", ...labelChips(labels)),
  );
  return el("li", "", link);
}
