// One episode on the screen: its facts, its cameras and its plots.

import { ask, linked, noteInLink } from "./api.js";
import { factColumns, markBadges, SCORES } from "./cells.js";
import { dropDown, el, fill, messageOf } from "./dom.js";
import { Frames } from "./frames.js";
import { Plot } from "./plot.js";

const PLOTTED_OF_A_KIND = 2;
let areValuesOpen = false;

/**
 * Returns the paths of the columns that the address names, or else of those worth seeing first.
 * @param {Plottable[]} columns
 */
function plottedPaths(columns) {
  if (linked("plots"))
    return linked("plots")
      .split(",")
      .map((path) => path.replace(/%2[5C]/g, decodeURIComponent));
  /** @param {string} root */
  const under = (root) =>
    columns
      .filter(({ path, size, lines }) => path.split("/")[0] === root && size === lines.length)
      .slice(0, PLOTTED_OF_A_KIND);
  return ["rewards", "actions", "observations"].flatMap(under).map(({ path }) => path);
}

export class Pane {
  /** @type {Plot[]} */
  #plots = [];
  #step = 0;
  #isFetchingValues = false;
  #facts = el("div", { className: "facts" });
  #task = el("p", { className: "task" });
  #plotList = el("section", { className: "plots" });
  #values = el("pre");
  #details = el("details", { className: "card" }, el("summary", {}, "This step"), this.#values);

  /**
   * @param {Episode} episode
   * @param {Session} session
   * @param {(step: number) => void} seek
   * @param {() => void} onPlotsChanged
   */
  constructor(episode, session, seek, onPlotsChanged) {
    this.episode = episode;
    this.session = session;
    this.seek = seek;
    this.onPlotsChanged = onPlotsChanged;
    this.frames = session.cameras.map((camera) => new Frames(episode.row, camera));
    const cameras = el("section", { className: "cameras" }, ...this.frames.map((f) => f.element));
    cameras.style.setProperty("--columns", `${Math.ceil(Math.sqrt(this.frames.length))}`);
    const stage = el("div", { className: "stage" }, cameras, this.#task);
    this.element = el("article", { className: "pane" }, this.#facts, stage, this.#plotList);
    this.#details.open = areValuesOpen;
    this.#details.ontoggle = () => {
      areValuesOpen = this.#details.open;
      this.#showValues();
    };
    this.drawFacts();
    this.drawPlots();
  }

  drawFacts() {
    const { row } = this.episode;
    const facts = factColumns(this.session).filter(({ name }) => name !== "task");
    const isBeside = linked("with") && linked("with") !== linked("episode");
    const isPinned = isBeside && linked("with") === `${row.episode}`;
    const scores = (isBeside ? [] : SCORES).filter(
      ({ name }) => row[/** @type {Score} */ (name)] !== null,
    );
    const pairs = [...facts, ...scores].map(({ title, help, cell }) =>
      el("div", { title: help }, el("dt", {}, title), el("dd", {}, cell(row))),
    );
    const title = el(
      "h2",
      {},
      `Episode ${row.episode}`,
      markBadges(row.mark),
      isPinned && el("span", { className: "badge on" }, "pinned"),
    );
    fill(this.#facts, title, el("dl", {}, ...pairs));
  }

  drawPlots() {
    const { plottable } = this.session;
    const paths = plottedPaths(plottable);
    /** @param {string[]} chosen */
    const choose = (chosen) => {
      const escaped = chosen.map((path) => path.replace(/[%,]/g, encodeURIComponent));
      noteInLink({ plots: escaped.join(",") || "none" });
      this.onPlotsChanged();
    };
    const known = paths.filter((path) => plottable.some((each) => each.path === path));
    for (const plot of this.#plots) plot.close();
    this.#plots = known.map((path) => {
      const column = /** @type {Plottable} */ (plottable.find((each) => each.path === path));
      const remove = () => choose(known.filter((each) => each !== path));
      return new Plot(this.episode.row, column, this.seek, remove);
    });
    const others = plottable.filter(({ path }) => !known.includes(path));
    const options = [["", "Add a plot…"], ...others.map(({ path }) => [path, path])];
    fill(
      this.#plotList,
      ...this.#plots.map((plot) => plot.element),
      others.length > 0 && dropDown("Add a plot", options, (path) => choose([...known, path])),
      this.#details,
    );
  }

  /**
   * Returns the task of a step: the last one marked for it, or else the stored one.
   * @param {number} step
   */
  taskAt(step) {
    const { row, laterTasks } = this.episode;
    const marked = row.mark.tasks?.findLast(({ start, stop }) => start <= step && step < stop);
    return (marked ?? laterTasks.findLast((change) => change.step <= step) ?? row).task;
  }

  /**
   * @param {number} step
   * @param {number} ahead How many further steps to have ready.
   */
  show(step, ahead) {
    const { length } = this.episode.row;
    this.#step = Math.min(step, length);
    for (const frames of this.frames) frames.show(this.#step, ahead);
    for (const plot of this.#plots) plot.show(this.#step);
    this.#task.textContent = this.taskAt(Math.min(step, length - 1));
    this.#showValues();
  }

  async #showValues() {
    if (!this.#details.open || this.#isFetchingValues) return;
    const step = this.#step;
    this.#isFetchingValues = true;
    this.#values.textContent = await ask(`episodes/${this.episode.row.episode}/steps/${step}`).then(
      (values) =>
        Object.entries(values)
          .map(
            ([name, value]) => `${name}: ${JSON.stringify(value, null, 1).replace(/\n */g, " ")}`,
          )
          .join("\n"),
      messageOf,
    );
    this.#isFetchingValues = false;
    if (step !== this.#step) this.#showValues();
  }

  close() {
    for (const each of [...this.frames, ...this.#plots]) each.close();
  }
}
