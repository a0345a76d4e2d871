// Gets the token from the address or from the reader, and keeps it for this tab only.

import { el, fill } from "./dom.js";

const TOKEN_KEY = "fence-token";

/** Moves a `#token=…` out of the address, and says whether there was one. */
export function takeTokenFromAddress() {
  // A plus sign is common in tokens, and no space is.
  const fragment = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  const token = fragment.get("token");
  if (token === null) return false;
  fragment.delete("token");
  history.replaceState(null, "", location.pathname + (fragment.size ? `#${fragment}` : ""));
  sessionStorage.setItem(TOKEN_KEY, token);
  return true;
}

export function keptToken() {
  return sessionStorage.getItem(TOKEN_KEY);
}

export function forgetToken() {
  sessionStorage.removeItem(TOKEN_KEY);
}

/**
 * @param {string} problem Why the last token failed, if one did.
 * @param {() => void} onToken
 */
export function showSignIn(problem, onToken) {
  // With no name, the field could not reach an address even if the form were sent.
  const field = el("input", { id: "token", type: "password", required: "", autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const form = el(
    "form",
    "card sign-in",
    el("h1", "brand", "fence"),
    el("label", { for: "token" }, "Token"),
    field,
    el(
      "p",
      "faint",
      "On the daemon’s machine, ",
      el("code", "hint", "sudo cat /var/lib/fence/token"),
      " prints it, unless its config names another token_file. This tab keeps it until you close it.",
    ),
    problem && el("p", { class: "notice bad", role: "alert" }, problem),
    el("button", "primary", "Sign in"),
  );
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN_KEY, field.value.trim());
    onToken();
  });
  document.title = "fence";
  fill(document.body, el("main", "", form));
  field.focus();
}
