// The entry of the live page: signs in, lists the sessions and follows the chosen one.

import { Api } from "./api.js";
import { button, el, fill, redraw } from "./dom.js";
import { bindSearchKey } from "./explorer.js";
import { followSession } from "./live-session.js";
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
  const main = el("main");
  const top = el("header", "", el("span", "brand", "fence"), button("link", "Sign out", () => signOut("")));
  fill(document.body, el("div", "live", el("aside", "", top, list.element), main));

  let following = new AbortController();
  function route() {
    following.abort();
    following = new AbortController();
    const id = chosenSession();
    list.choose(id);
    const pane = el("div");
    fill(main, pane);
    if (id) followSession(api, id, pane, AbortSignal.any([signal, following.signal]));
  }
  addEventListener("hashchange", route, { signal });
  route();

  list.follow(api, signal, ([first]) => {
    if (chosenSession()) return;
    if (first) location.replace(`#${new URLSearchParams({ session: first.id })}`);
    else redraw(main, "empty", drawWelcome);
  });
}

function chosenSession() {
  return new URLSearchParams(location.hash.slice(1)).get("session") ?? "";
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
enter();
