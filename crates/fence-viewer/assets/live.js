// The entry of the live page: signs in, lists the sessions and follows the chosen one.

import { addressWith, chosen, watchPlace } from "./address.js";
import { Api } from "./api.js";
import { button, el, fill, redraw } from "./dom.js";
import { bindSearchKey } from "./explorer.js";
import { followSession } from "./live-session.js";
import { Notices } from "./notices.js";
import { watchPresses } from "./patch.js";
import { SessionList } from "./session-list.js";
import { forgetToken, keptToken, showSignIn, takeTokenFromAddress } from "./sign-in.js";

/** Ends everything that uses the present token. */
let signedIn = new AbortController();

/** @param {string} problem */
function signOut(problem) {
  signedIn.abort();
  forgetToken();
  showSignIn(problem, enter);
}

function enter() {
  signedIn.abort();
  const token = keptToken();
  if (!token) return signOut("");
  const { signal } = (signedIn = new AbortController());
  const api = new Api(token, () => signOut("The daemon does not know this token."));
  const list = new SessionList();
  const notices = new Notices();
  const content = el("div");
  const top = el("header", "", el("span", "brand", "fence"), button("link", "Sign out", () => signOut("")));
  fill(document.body, el("div", "live", el("aside", "", top, list.element), el("main", "", notices.element, content)));
  notices.watch(api, signal);
  notices.returns.addEventListener("change", () => list.refresh());

  let following = new AbortController();
  /** @type {string | null} */
  let followed = null;
  function route() {
    list.readAddress();
    if (followed === chosen("session")) return;
    followed = chosen("session");
    following.abort();
    following = new AbortController();
    notices.setLasting("");
    notices.setPassing("");
    const pane = el("div");
    fill(content, pane);
    if (!followed) return;
    followSession(api, pane, notices, AbortSignal.any([signal, following.signal]), (id) => {
      followed = id;
      list.draw();
    });
  }
  addEventListener("hashchange", route, { signal });
  route();

  list.follow(api, signal, ([first]) => {
    if (chosen("session")) return;
    if (first) location.replace(addressWith({ session: first.id }));
    else if (content.firstElementChild instanceof HTMLElement) redraw(content.firstElementChild, "empty", drawWelcome);
  });
}

function drawWelcome() {
  return [
    el(
      "div",
      "welcome",
      el("h1", "", "No sessions yet"),
      el("p", "faint", "Run a command under fence, and it appears here as it works."),
      el("code", "hint", "fencectl run -- bash"),
    ),
  ];
}

takeTokenFromAddress();
addEventListener("hashchange", () => takeTokenFromAddress() && enter());
bindSearchKey();
watchPlace();
watchPresses();
enter();
