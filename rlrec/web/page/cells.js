// The columns of the table of episodes, and how their cells are written.

import { el, number } from "./dom.js";

/**
 * @typedef {object} Column
 * @property {string} name The name by which the server sorts and filters.
 * @property {string} title
 * @property {string} help
 * @property {(row: Row) => import("./dom.js").Child} cell
 * @property {boolean} [isText]
 */

/**
 * Returns the column of a quality score, whose cell stands out above `alarming`.
 * @param {Score} name
 * @param {string} title
 * @param {string} help
 * @param {(value: number) => string} format
 * @param {number} alarming
 * @returns {Column}
 */
function score(name, title, help, format, alarming) {
  /** @param {Row} row */
  const cell = ({ [name]: value }) =>
    value === null
      ? el("span", { className: "muted" }, "–")
      : el("span", { className: Math.abs(value) > alarming ? "alarming" : "" }, format(value));
  return { name, title, help, cell };
}

/** @param {number} share */
export const percent = (share) => `${Math.round(share * 100)}%`;
/** @param {number} z */
const deviations = (z) => `${z >= 0.05 ? "+" : ""}${(Math.abs(z) < 0.05 ? 0 : z).toFixed(1)}σ`;

export const SCORES = [
  score("idle", "Idle", "The share of steps in which nothing moves", percent, 0.5),
  score("jerk", "Jerk", "Roughness, against the median episode", (x) => `${x.toFixed(1)}×`, 3),
  score("saturated", "Saturated", "The share of actions at a bound", percent, 0.5),
  score("unusual_length", "Odd length", "Distance from the median length", deviations, 3.5),
  score("unusual_return", "Odd return", "Distance from the median return", deviations, 3.5),
  score("duplicate_of", "Like", "An earlier episode that is nearly the same", (i) => `#${i}`, -1),
];

/** @param {Mark} mark */
export function markBadges({ verdict, trim, tasks }) {
  return el(
    "span",
    { className: "badges" },
    verdict && el("span", { className: `badge ${verdict}` }, verdict),
    trim && el("span", { className: "badge" }, "trim"),
    tasks && el("span", { className: "badge" }, "task"),
  );
}

/**
 * Returns the columns that tell a dataset's episodes apart, without the scores.
 * @param {Session} session
 * @returns {Column[]}
 */
export function factColumns({ hasSuccess, hasTasks, sources }) {
  /** @type {(Column | false)[]} */
  const columns = [
    { name: "return", title: "Return", help: "", cell: (row) => number(row.return) },
    { name: "length", title: "Length", help: "In steps", cell: (row) => number(row.length) },
    { name: "ending", title: "Ending", help: "", cell: (row) => row.ending, isText: true },
    hasSuccess && {
      name: "success",
      title: "Success",
      help: "",
      cell: (row) => (row.success ? "yes" : "no"),
      isText: true,
    },
    hasTasks && {
      name: "task",
      title: "Task",
      help: "The task of the first step",
      cell: (row) => el("span", { title: row.task }, row.task),
      isText: true,
    },
    {
      name: "source",
      title: "Source",
      help: "The environment and the policy",
      cell: ({ source }) => el("span", { title: sources[source] }, `${source}: ${sources[source]}`),
      isText: true,
    },
  ];
  return columns.filter((each) => each !== false);
}
