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

/** Whether Tab has moved the focus since the last click. A clicked control takes no keys. */
let isTabbing = false;

/**
 * Returns whether a key is for a field, a dialog or the browser, and not for the page.
 * @param {KeyboardEvent} event
 */
function isForOthers({ target, key, ctrlKey, metaKey, altKey }) {
  const focused = /** @type {HTMLElement} */ (target);
  const isActivation = ["Enter", " "].includes(key) && focused.matches("button, a, summary");
  // A dialog that has just closed keeps the focus for a moment.
  const isTyped = focused.closest("dialog")?.open ?? focused.matches("input:not([type=range])");
  const isForControl = isTabbing && (isActivation || focused.matches("select"));
  return isForControl || isTyped || ctrlKey || metaKey || altKey;
}

async function start() {
  setUpTheme();
  /** @type {Session} */
  const session = await ask("session");
  const app = session.mode === "play" ? new PlayScreen() : new Viewer(session);
  find("#help").onclick = () => showKeys(app.shortcuts).then(() => find("#help").blur());
  document.addEventListener("pointerdown", () => {
    isTabbing = false;
  });
  document.addEventListener("keydown", (event) => {
    isTabbing ||= event.key === "Tab";
    if (isForOthers(event)) return;
    if (!isTabbing) /** @type {HTMLElement} */ (event.target).blur();
    if (event.key === "?") showKeys(app.shortcuts);
    else if (app.press(event)) event.preventDefault();
  });
}

start().catch((error) => fill(find("main"), stateMessage("Cannot load", messageOf(error))));
