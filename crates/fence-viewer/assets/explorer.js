// Search and filters over all events. It reads only as far as it needs to fill the list.

import { choose, chosen } from "./address.js";
import { button, el, fill, summarised, visible } from "./dom.js";
import { eventRow } from "./event-list.js";
import { counted, figure, messageOf, subject } from "./words.js";

const KINDS = ["read", "write", "exec", "connect", "listen", "dns", "http", "syscall", "command", "exit", "session", "lost"];
const FIRST_ROWS = 25;
const MORE_ROWS = 200;

/**
 * Every word of the text must be somewhere in the event, as stored or as shown.
 * @param {Filter} filter
 * @returns {(event: FenceEvent) => boolean}
 */
function matcher({ text, kind, verdict, command }) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const seeksEscape = text.includes("\\");
  return (event) => {
    if ((kind && event.kind !== kind) || (verdict && event.verdict !== verdict)) return false;
    if (command && event.command !== Number(command)) return false;
    if (!words.length) return true;
    const { target, exe, op, result, outcome, rule = "", pid } = event;
    const stored = `${subject(event)} ${target} ${exe} ${op} ${result} ${outcome} ${rule} ${pid}`;
    const all = (seeksEscape ? `${stored} ${visible(stored)}` : stored).toLowerCase();
    return words.every((word) => all.includes(word));
  };
}

/** One filter's progress through the events. */
class Search {
  /** Matches that are read but not yet shown. @type {FenceEvent[]} */
  waiting = [];
  shown = 0;
  wanted = Math.max(Number.parseInt(chosen("rows")) || 0, FIRST_ROWS);
  scanned = 0;
  /** @type {Promise<void> | null} */
  reading = null;

  /**
   * @param {Provenance} origin
   * @param {Filter} filter
   */
  constructor(origin, filter) {
    this.cursor = origin.open(filter);
    this.matches = matcher(filter);
  }
}

/**
 * @param {string} name
 * @param {string} all
 * @param {string[]} values
 */
export function choice(name, all, values) {
  const options = values.map((value) => el("option", { value }, value));
  return el("select", { name, "aria-label": name }, el("option", { value: "" }, all), ...options);
}

export class Explorer {
  #text = el("input", { type: "search", name: "text", "aria-label": "Search events", placeholder: "Search paths, programs, rules  ( / )" });
  #kind = choice("kind", "Any kind", KINDS);
  #verdict = choice("verdict", "Any verdict", ["violation", "quiet", "allow"]);
  #command = el("input", { type: "number", name: "command", min: "0", "aria-label": "Command number", placeholder: "Command" });
  #list = el("ol", "events");
  #status = el("span", { class: "faint", role: "status" });
  #more = button("", "Show more", () => {
    choose({ rows: String((this.#search.wanted += MORE_ROWS)) });
    this.catchUp();
  });
  #origin;
  #search;

  /** @param {Provenance} origin */
  constructor(origin) {
    const filters = el("div", { class: "filters", role: "search" }, this.#text, this.#kind, this.#verdict, this.#command);
    filters.addEventListener("input", () => {
      choose({ ...this.#filter(), rows: "" });
      this.#restart();
    });
    this.element = el(
      "section",
      { id: "events" },
      el("h2", "", "Events"),
      el(
        "div",
        "card",
        filters,
        origin.leftOut > 0 &&
          summarised(
            `${counted(origin.leftOut, "event")} did not fit in this file and cannot be searched here. ` +
              "Late reads are left out first, and violations last.",
          ),
        this.#list,
        el("footer", "", this.#status, this.#more),
      ),
    );
    this.#origin = origin;
    this.#fillFields();
    this.#search = new Search(origin, this.#filter());
  }

  /** @param {number} command */
  showCommand(command) {
    choose({ text: "", kind: "", verdict: "", command: String(command), rows: "" }, true);
    this.readAddress();
    this.#command.focus({ preventScroll: true });
    this.element.scrollIntoView();
  }

  readAddress() {
    this.#fillFields();
    return this.#restart();
  }

  /** Fills the list, with events that have arrived since too. */
  catchUp() {
    return (this.#search.reading ??= this.#fillList(this.#search));
  }

  #fillFields() {
    for (const field of [this.#text, this.#kind, this.#verdict, this.#command]) field.value = chosen(field.name);
  }

  /** @param {Search} search */
  async #fillList(search) {
    this.#list.ariaBusy = "true";
    const status = await this.#read(search).catch((error) => `The search stopped: ${messageOf(error)}`);
    search.reading = null;
    if (search !== this.#search) return;
    this.#list.ariaBusy = "false";
    fill(this.#status, status);
  }

  #filter() {
    return { text: this.#text.value, kind: this.#kind.value, verdict: this.#verdict.value, command: this.#command.value };
  }

  #restart() {
    this.#search = new Search(this.#origin, this.#filter());
    fill(this.#list);
    return this.catchUp();
  }

  /**
   * @param {Search} search
   * @returns {Promise<string>} What to say below the list.
   */
  async #read(search) {
    while (search === this.#search) {
      const rows = search.waiting.splice(0, search.wanted - search.shown);
      this.#list.append(...rows.map((event) => eventRow("found", event)));
      search.shown += rows.length;
      this.#more.hidden = !search.waiting.length;
      if (search.waiting.length) return `The first ${figure(search.shown)} that match.`;
      const events = await search.cursor();
      if (!events) return search.shown ? `${counted(search.shown, "event")}.` : "No event matches.";
      search.waiting = events.filter(search.matches);
      search.scanned += events.length;
      if (search === this.#search) fill(this.#status, `Searching: ${counted(search.scanned, "event")} so far…`);
    }
    return "";
  }
}

/** Makes `/` jump to the search field. */
export function bindSearchKey() {
  document.addEventListener("keydown", (event) => {
    const field = document.querySelector("#events input");
    const isTaken = event.target instanceof HTMLInputElement || event.ctrlKey || event.metaKey || event.altKey;
    if (event.key !== "/" || isTaken || !(field instanceof HTMLElement)) return;
    event.preventDefault();
    field.focus();
  });
}
