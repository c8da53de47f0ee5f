// A plot of one column over an episode, with a line at the playhead.

import { request } from "./api.js";
import { button, el, fill, messageOf, number } from "./dom.js";

const COLOURS = [
  "#4c8bf5",
  "#f08a3c",
  "#35b27f",
  "#e5588a",
  "#9b7bf0",
  "#2fb6cc",
  "#c9a227",
  "#8b97a8",
];
const MARGIN = 0.06;

export class Plot {
  #points = new Float32Array();
  #step = 0;
  #canvas = el("canvas");
  #playhead = el("i", { className: "playhead" });
  #range = el("div", { className: "range muted" });
  #resizes = new ResizeObserver(() => this.#draw());

  /**
   * @param {Row} row
   * @param {Plottable} column
   * @param {(step: number) => void} seek
   * @param {() => void} remove
   */
  constructor(row, column, seek, remove) {
    this.row = row;
    this.lines = column.lines.length;
    this.values = column.lines.map(() => el("b"));
    const legend = column.lines.map((name, line) => {
      const swatch = el("i");
      swatch.style.background = COLOURS[line % COLOURS.length];
      return el("span", {}, swatch, column.size > 1 && name, this.values[line]);
    });
    const area = el("div", { className: "area" }, this.#canvas, this.#range, this.#playhead);
    area.onpointerdown = area.onpointermove = ({ buttons, clientX }) => {
      const { left, width } = area.getBoundingClientRect();
      if (buttons === 1) seek(Math.round(((clientX - left) / width) * row.length));
    };
    const more = column.size > this.lines && ` (the first ${this.lines} of ${column.size})`;
    const close = Object.assign(button("×", "", remove), { ariaLabel: `Remove ${column.path}` });
    this.element = el(
      "figure",
      { className: "card plot" },
      el("figcaption", {}, column.path, more, close),
      area,
      el("div", { className: "legend" }, ...legend),
    );
    request(`episodes/${row.episode}/points`, { path: column.path })
      .then(async (response) => {
        this.#points = new Float32Array(await response.arrayBuffer());
        this.#draw();
        this.show(this.#step);
      })
      .catch((error) => fill(area, el("p", { className: "muted" }, messageOf(error))));
    this.#resizes.observe(area);
  }

  #draw() {
    const canvas = this.#canvas;
    const context = canvas.getContext("2d");
    const count = this.#points.length / this.lines;
    const finite = this.#points.filter(Number.isFinite);
    if (!context || !count) return;
    if (!finite.length) return void fill(this.#range, el("span", {}, "No values"));
    const low = finite.reduce((a, b) => Math.min(a, b));
    const high = finite.reduce((a, b) => Math.max(a, b));
    fill(this.#range, el("span", {}, number(high)), high > low && el("span", {}, number(low)));
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    Object.assign(context, { lineWidth: 1.4 * devicePixelRatio, lineJoin: "round" });
    const spacing = canvas.width / count;
    for (let line = 0; line < this.lines; line++) {
      context.beginPath();
      let isJoined = false;
      for (let point = 0; point < count; point++) {
        const value = this.#points[point * this.lines + line];
        const share = high > low ? (high - value) / (high - low) : 0.5;
        const y = (MARGIN + (1 - 2 * MARGIN) * share) * canvas.height;
        if (Number.isFinite(value)) {
          context[isJoined ? "lineTo" : "moveTo"](point * spacing, y);
          context.lineTo((point + 1) * spacing, y); // a value holds until the next step
        }
        isJoined = Number.isFinite(value);
      }
      context.strokeStyle = COLOURS[line % COLOURS.length];
      context.stroke();
    }
  }

  /** @param {number} step */
  show(step) {
    this.#step = step;
    this.#playhead.style.left = `${(100 * step) / this.row.length}%`;
    // A long episode has only the lowest and highest values of runs of steps.
    if (this.#points.length !== this.row.length * this.lines) return;
    this.values.forEach((value, line) => {
      value.textContent = number(this.#points[step * this.lines + line] ?? null);
    });
  }

  close() {
    this.#resizes.disconnect();
  }
}
