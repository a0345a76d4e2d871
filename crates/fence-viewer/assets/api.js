// Calls to the daemon. The token travels only in the Authorization header.

const EVENTS_PER_PAGE = 1000;
const SESSIONS_PER_PAGE = 1000;
const LONGEST_SILENCE_MS = 2000;

export class Unanswered extends Error {}

export class Api {
  #token;
  #onRefused;
  /** Known after the first answer. */
  isReadOnly = false;

  /**
   * @param {string} token
   * @param {() => void} onRefused Called when the daemon does not take the token.
   */
  constructor(token, onRefused) {
    this.#token = token;
    this.#onRefused = onRefused;
  }

  answers() {
    const signal = AbortSignal.timeout(LONGEST_SILENCE_MS);
    return fetch(".", { method: "HEAD", credentials: "omit", cache: "no-store", signal }).then(({ ok }) => ok, () => false);
  }

  /**
   * The newest that match, and the live ones however old.
   * @param {{ search: string, conclusion: string }} filter
   * @param {number} wanted
   * @param {AbortSignal} signal
   */
  async sessions(filter, wanted, signal) {
    /** @type {Map<string, Session>} */
    const found = new Map();
    const add = async (/** @type {Record<string, string>} */ more) => {
      const answer = await this.#send(`sessions?${new URLSearchParams({ ...filter, ...more })}`, { signal });
      /** @type {{ sessions: Session[], next: string | null }} */
      const { sessions, next } = await answer.json();
      for (const session of sessions) found.set(session.id, session);
      return next ?? "";
    };
    let before = "";
    do before = await add({ before, limit: String(Math.min(wanted - found.size, SESSIONS_PER_PAGE)) });
    while (before && found.size < wanted);
    for (const state of before ? ["running", "frozen"] : []) await add({ before, state });
    return { sessions: [...found.values()], hasOlder: Boolean(before) };
  }

  /**
   * @param {string} id
   * @param {AbortSignal} signal
   * @returns {Promise<Summary>}
   */
  async summary(id, signal) {
    return (await this.#send(`sessions/${encodeURIComponent(id)}/summary`, { signal })).json();
  }

  /**
   * @param {string} id
   * @param {SessionAction} action
   */
  async act(id, action) {
    await this.#send(`sessions/${encodeURIComponent(id)}/${action}`, { method: "POST" });
  }

  /**
   * @param {string} id
   * @param {Entries} entries
   * @param {string | null} span
   */
  async allow(id, entries, span) {
    await this.#send(`sessions/${encodeURIComponent(id)}/grants`, { method: "POST", body: JSON.stringify({ ...entries, for: span }) });
  }

  /**
   * @param {string} id
   * @param {number} grant
   */
  async withdraw(id, grant) {
    await this.#send(`sessions/${encodeURIComponent(id)}/grants/${grant}`, { method: "DELETE" });
  }

  /**
   * @param {string} session
   * @param {Filter} filter
   * @param {AbortSignal} signal
   * @returns {Cursor}
   */
  cursor(session, { kind, verdict, command }, signal) {
    let after = 0;
    return async () => {
      // The daemon takes an empty value as no condition.
      const query = { session, kind, verdict, command, limit: String(EVENTS_PER_PAGE), after: String(after) };
      /** @type {{ events: FenceEvent[], next: number | null }} */
      const { events, next } = await (await this.#send(`events?${new URLSearchParams(query)}`, { signal })).json();
      after = next ?? events.at(-1)?.seq ?? after;
      return events.length || next !== null ? events : null;
    };
  }

  /**
   * Waits on the stream for an event of the session after `seq`, then hangs up: a browser could
   * not keep pace with a busy agent, and the next summary covers all that came meanwhile.
   * @param {string} session
   * @param {number} seq
   * @param {AbortSignal} signal
   */
  async nextEvent(session, seq, signal) {
    const query = new URLSearchParams({ session, after: String(seq) });
    const { body } = await this.#send(`events/stream?${query}`, { signal });
    const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
    let tail = "\n";
    while (reader && !tail.includes("\ndata:")) {
      const { value } = await reader.read();
      if (value === undefined) return;
      tail = tail.slice(-"\ndata:".length) + value;
    }
    await reader?.cancel();
  }

  /**
   * @param {string} route
   * @param {RequestInit} options
   */
  async #send(route, options) {
    const headers = { Authorization: `Bearer ${this.#token}`, "Content-Type": "application/json" };
    const request = fetch(`v1/${route}`, { ...options, headers, credentials: "omit", cache: "no-store", redirect: "error" });
    const response = await request.catch((cause) => {
      throw new Unanswered("The daemon does not answer.", { cause });
    });
    this.isReadOnly ||= response.headers.get("fence-access") === "read";
    if (response.ok) return response;
    if (response.status === 401) this.#onRefused();
    const problem = await response.json().catch(() => ({}));
    throw new Error(problem.detail ?? `The daemon answered with status ${response.status}.`);
  }
}

/**
 * Resolves after a while, or as soon as `signal` aborts.
 * @param {number} span In milliseconds.
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
export function pause(span, signal) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, signal.aborted ? 0 : span);
    signal.addEventListener("abort", end);
  });
}
