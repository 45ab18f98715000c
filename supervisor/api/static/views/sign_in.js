import { keepToken } from "../api.js";
import { h } from "../dom.js";
import { brand } from "../frame.js";

export function signIn(problem, signedIn) {
  const submit = (event) => {
    event.preventDefault();
    const form = new FormData(event.target);
    keepToken(form.get("token").trim(), form.has("remember"));
    signedIn();
  };
  const token = h("input", {
    type: "password",
    name: "token",
    autocomplete: "current-password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    title: "A token is ASCII, without spaces.",
  });
  const own = ["Use the token that ", h("code", "supervisorctl users add"), " printed for you. "];
  const otherwise = [", or else ", h("code", "api.token"), " in its state folder."];
  const form = h(
    "form.card",
    { on: { submit } },
    brand(),
    h("h1", "Sign in"),
    h("p.muted", own, "The admin's is the daemon's ", h("code", "token"), otherwise),
    h("label.field", "Token", token),
    h(
      "label.choice",
      h("input", { type: "checkbox", name: "remember" }),
      "Remember on this device",
    ),
    h("p.problem", { role: "alert" }, problem),
    h("button.button.primary", "Sign in"),
  );
  return h("main.sign-in", form);
}
