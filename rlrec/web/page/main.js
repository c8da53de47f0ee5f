// The page's entry: the theme, the keys, and which screen to show.

import { ask } from "./api.js";
import { el, fill, find, keycap, messageOf, showDialog, stateMessage } from "./dom.js";
import { PlayScreen } from "./play.js";
import { Viewer } from "./viewer.js";

/** @param {Shortcut[]} shortcuts */
function showKeys(shortcuts) {
  const rows = shortcuts.flatMap(([keys, does]) => [
    el("dt", {}, ...keys.map(keycap)),
    el("dd", {}, does),
  ]);
  return showDialog("Keys", el("dl", { className: "keys" }, ...rows));
}

function setUpTheme() {
  const { dataset } = document.documentElement;
  dataset.theme = localStorage.getItem("theme") ?? "";
  find("#theme").onclick = () => {
    const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
    const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark;
    dataset.theme = isDark ? "light" : "dark";
    localStorage.setItem("theme", dataset.theme);
    find("#theme").blur();
  };
}

/**
 * Returns whether a key is for a field, a dialog or the browser, and not for the page.
 * @param {KeyboardEvent} event
 */
function isForOthers(event) {
  const target = /** @type {HTMLElement} */ (event.target);
  const isActivation = ["Enter", " "].includes(event.key) && target.matches("button, a, summary");
  const isTyped = target.matches("input:not([type=range]), select, dialog, dialog *");
  return isActivation || isTyped || event.ctrlKey || event.metaKey || event.altKey;
}

async function start() {
  setUpTheme();
  /** @type {Session} */
  const session = await ask("session");
  const app = session.mode === "play" ? new PlayScreen() : new Viewer(session);
  find("#help").onclick = () => showKeys(app.shortcuts).then(() => find("#help").blur());
  document.addEventListener("keydown", (event) => {
    if (isForOthers(event)) return;
    if (event.key === "?") showKeys(app.shortcuts);
    else if (app.press(event)) event.preventDefault();
  });
}

start().catch((error) => fill(find("main"), stateMessage("Cannot load", messageOf(error))));
