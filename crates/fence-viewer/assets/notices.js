// What has gone wrong, where it is in sight however far the page is scrolled.

import { pause } from "./api.js";
import { button, el, redraw } from "./dom.js";

const HEARTBEAT_MS = 1000;

export class Notices {
  element = el("div", { id: "notices", role: "alert" });
  /** Sends `change` when the daemon answers again. */
  returns = new EventTarget();
  #isAway = false;
  #lasting = "";
  #passing = "";

  /**
   * A daemon that is stopped or cut off fails no request; it only leaves them waiting.
   * @param {import("./api.js").Api} api
   * @param {AbortSignal} signal
   */
  async watch(api, signal) {
    while (!signal.aborted) {
      const wasAway = this.#isAway;
      this.#isAway = !(await api.answers());
      if (wasAway && !this.#isAway) {
        this.#lasting = this.#passing = "";
        this.returns.dispatchEvent(new Event("change"));
      }
      this.#draw();
      await pause(HEARTBEAT_MS, signal);
    }
  }

  /** @param {string} problem Why the view is not current; empty once it is. */
  setLasting(problem) {
    this.#lasting = problem;
    this.#draw();
  }

  /** @param {string} text What came of the reader's last action, if they need to know. */
  setPassing(text) {
    this.#passing = text;
    this.#draw();
  }

  #draw() {
    const lasting = this.#isAway ? "The daemon does not answer. This page may be out of date." : this.#lasting;
    const passing = this.#passing;
    redraw(this.element, [lasting, passing], () => [
      lasting && el("p", "notice warn", lasting),
      passing && el("p", "notice bad", el("span", "", passing), button("", "Dismiss", () => this.setPassing(""))),
    ]);
  }
}
