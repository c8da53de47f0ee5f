// The playhead: playing, the scrubber, and the marks that are drawn on it.

import { noterForThisVisit } from "./api.js";
import { button, dropDown, el, fill, number } from "./dom.js";

const SPEEDS = [0.25, 0.5, 1, 2, 4, 8];
const SECONDS_AHEAD = 0.6;
const LONGEST_FRAME_SECONDS = 0.1;
const LINK_AFTER_MS = 250;

export class Transport {
  /** @type {import("./pane.js").Pane[]} */
  #panes = [];
  #position = 0;
  #animation = 0;
  #linkTimer = 0;
  #noteInLink = noterForThisVisit();
  #scrubber = el("input", { type: "range", min: "0", ariaLabel: "Step", tabIndex: -1 });
  #stretches = el("div", { className: "stretches" });
  #clock = el("output", { className: "clock" });
  #toggle = button("", "", () => this.toggle(), "toggle");
  #speed = dropDown(
    "Speed",
    SPEEDS.map((speed) => [`${speed}`, `${speed}×`]),
    () => {},
  );

  constructor() {
    this.#speed.value = "1";
    this.#scrubber.oninput = () => this.seek(this.#scrubber.valueAsNumber);
    const track = el("div", { className: "track" }, this.#stretches, this.#scrubber);
    const parts = [this.#toggle, track, this.#clock, this.#speed];
    this.element = el("div", { className: "transport" }, ...parts);
  }

  get step() {
    return Math.floor(this.#position);
  }

  /** The last position, which shows the observation after the last step. */
  get length() {
    return Math.max(...this.#panes.map((pane) => pane.episode.row.length));
  }

  get #stepsPerSecond() {
    return this.#panes[0].episode.fps * Number(this.#speed.value);
  }

  /**
   * Takes the episodes to play together, at the first one's frame rate.
   * @param {import("./pane.js").Pane[]} panes
   * @param {number} step
   */
  load(panes, step) {
    this.stop();
    this.#panes = panes;
    this.#noteInLink = noterForThisVisit();
    this.#scrubber.max = `${this.length}`;
    this.#moveTo(step);
  }

  /**
   * Pauses at a step, and has the address name it.
   * @param {number} step
   */
  seek(step) {
    this.stop();
    this.#moveTo(step);
    // Browsers refuse to change the address as often as a scrubber moves.
    this.#linkTimer = setTimeout(() => this.#noteInLink({ t: this.step }), LINK_AFTER_MS);
  }

  toggle() {
    if (this.#animation) this.seek(this.step);
    else this.play();
  }

  play() {
    this.stop();
    this.#noteInLink({ t: null });
    if (this.step >= this.length) this.#position = 0;
    let last = performance.now();
    const advance = () => {
      const seconds = Math.min((performance.now() - last) / 1000, LONGEST_FRAME_SECONDS);
      last = performance.now();
      const isReady = this.#panes.every(({ frames }) => frames.every((f) => f.has(this.step)));
      this.#animation = requestAnimationFrame(advance);
      if (isReady) this.#moveTo(this.#position + seconds * this.#stepsPerSecond);
      if (this.step >= this.length) this.stop();
    };
    this.#animation = requestAnimationFrame(advance);
    this.#toggle.ariaLabel = "Pause";
  }

  stop() {
    cancelAnimationFrame(this.#animation);
    clearTimeout(this.#linkTimer);
    this.#animation = 0;
    this.#toggle.ariaLabel = "Play";
  }

  /** @param {number} by */
  changeSpeed(by) {
    const index = this.#speed.selectedIndex + by;
    if (index in SPEEDS) this.#speed.selectedIndex = index;
  }

  /** @param {number} position */
  #moveTo(position) {
    this.#position = Math.max(0, Math.min(position, this.length));
    this.refresh();
  }

  refresh() {
    const { step } = this;
    for (const pane of this.#panes) pane.show(step, SECONDS_AHEAD * this.#stepsPerSecond);
    this.#scrubber.value = `${step}`;
    const seconds = (step / this.#panes[0].episode.fps).toFixed(1);
    this.#clock.value = `${number(step)} / ${number(this.length)} · ${seconds} s`;
  }

  /**
   * Draws on the scrubber what a mark cuts off, its tasks, and where a new task begins.
   * @param {Row} row
   * @param {number | undefined} taskStart
   */
  drawMark({ length, mark }, taskStart) {
    /**
     * @param {string} className
     * @param {number} start
     * @param {number} stop
     */
    const stretch = (className, start, stop, text = "") => {
      const made = el("span", { className }, text);
      made.style.left = `${(100 * start) / this.length}%`;
      made.style.width = `${(100 * (stop - start)) / this.length}%`;
      return made;
    };
    const [start, stop] = mark.trim ?? [0, length];
    fill(
      this.#stretches,
      stretch("kept", start, stop),
      ...(mark.tasks ?? []).map((each) => stretch("labelled", each.start, each.stop, each.task)),
      taskStart !== undefined && stretch("begun", taskStart, taskStart),
    );
  }
}
