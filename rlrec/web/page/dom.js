// Building elements, and the parts of the page that every screen shares.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * Makes an element. Children that are text stay text, whatever they hold.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {{[Name in keyof HTMLElementTagNameMap[Tag] & string]?: unknown}} properties
 * @param {Child[]} children
 */
export function el(tag, properties = {}, ...children) {
  return fill(Object.assign(document.createElement(tag), properties), ...children);
}

/**
 * Replaces an element's children, and leaves out those that are false or empty.
 * @template {Element} Parent
 * @param {Parent} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  parent.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return parent;
}

/** @param {string} selector */
export function find(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

/** @type {Record<string, string>} */
const KEY_LABELS = {
  left: "←",
  right: "→",
  up: "↑",
  down: "↓",
  " ": "Space",
  escape: "Esc",
  period: ".",
};

/** @param {string} key */
export function keycap(key) {
  const name = key.toLowerCase().replace("arrow", "");
  return el("kbd", {}, KEY_LABELS[name] ?? name[0].toUpperCase() + key.slice(1));
}

/**
 * Makes a button that shows its key, and leaves the keyboard to the page once it is clicked.
 * @param {string} label
 * @param {string} key
 * @param {() => unknown} run
 */
export function button(label, key, run, className = "") {
  const made = el("button", { type: "button", className }, label, key && keycap(key));
  made.onmousedown = (event) => event.preventDefault();
  made.onclick = run;
  return made;
}

/**
 * Makes a drop-down list, which gives the keyboard back to the page after a choice.
 * @param {string} label
 * @param {string[][]} options Each option's value and text.
 * @param {(value: string) => unknown} choose
 */
export function dropDown(label, options, choose) {
  const items = options.map(([value, text]) => new Option(text, value));
  const made = el("select", { ariaLabel: label, title: label }, ...items);
  made.onchange = () => {
    made.blur();
    choose(made.value);
  };
  return made;
}

/**
 * Makes the message that stands in for something that is empty, loading or broken.
 * @param {string} title
 * @param {Child[]} details
 */
export function stateMessage(title, ...details) {
  const lines = details.filter(Boolean).map((each) => el("div", {}, each));
  return el("div", { className: "state" }, el("strong", {}, title), ...lines);
}

/**
 * Shows a dialog, and resolves once it is closed.
 * @param {string} title
 * @param {Child[]} children
 * @returns {Promise<string>} The dialog's `returnValue`.
 */
export function showDialog(title, ...children) {
  const dialog = el("dialog", {}, el("h2", {}, title), ...children);
  dialog.setAttribute("closedby", "any");
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue);
    };
  });
}

/** @param {string} message A problem to show at the top of the page, or empty text for none. */
export function showProblem(message) {
  fill(find("#banner"), message).hidden = !message;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Formats a number to about four digits, and a missing one as a dash.
 * @param {number | null} value
 */
export function number(value) {
  if (value === null || Number.isNaN(value)) return "–";
  const size = Math.abs(value);
  if (value && (size >= 1e9 || size < 1e-3)) return value.toExponential(1);
  const digits = size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return value.toLocaleString("en", digits);
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}
