// Calls to the daemon. The token travels only in the Authorization header.

const EVENTS_PER_PAGE = 1000;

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

  /**
   * The newest thousand.
   * @param {string} labels `key=value` words that each session must have.
   * @param {AbortSignal} signal
   * @returns {Promise<Session[]>}
   */
  async sessions(labels, signal) {
    const query = new URLSearchParams(labels.split(/\s+/).flatMap((label) => (label ? [["label", label]] : [])));
    return (await (await this.#send(`sessions?${query}`, { signal })).json()).sessions;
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
   * @param {"freeze" | "thaw" | "kill"} action
   */
  async act(id, action) {
    await this.#send(`sessions/${encodeURIComponent(id)}/${action}`, { method: "POST" });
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
    const headers = { Authorization: `Bearer ${this.#token}` };
    const request = fetch(`v1/${route}`, { ...options, headers, credentials: "omit", cache: "no-store", redirect: "error" });
    const response = await request.catch((cause) => {
      throw new Error("The daemon does not answer.", { cause });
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
