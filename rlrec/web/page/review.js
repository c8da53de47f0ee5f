// The screen on which episodes are played and marked, one after another.

import { ask, link, linked, listQuery } from "./api.js";
import { markBadges } from "./cells.js";
import { button, counted, el, fill, messageOf, number, showDialog, stateMessage } from "./dom.js";
import { Pane } from "./pane.js";
import { Transport } from "./transport.js";

const LONG_JUMP = 10;
const SCORING_POLL_MS = 1000;
const TO_TABLE = { episode: null, t: null, with: null };

/** @param {string} text An episode's index, as the address has it. */
function indexIn(text) {
  if (!/^\d+$/.test(text)) throw new Error(`There is no episode ${text}.`);
  return text;
}

/** @implements {Screenful} */
export class ReviewScreen {
  /** @type {Pane[]} The episode under review, and any that is pinned beside it. */
  #panes = [];
  /** @type {number | undefined} */
  #taskStart;
  /** @type {Set<string>} */
  #usedTasks = new Set();
  #timer = 0;
  #transport = new Transport();
  #list = el("nav", { className: "nearby" });
  #paneList = el("div", { className: "panes" });
  #actions = el("div", { className: "actions" });
  #controls = el("footer", { className: "card" }, this.#transport.element, this.#actions);
  element = el("div", { className: "review-screen" }, this.#list, this.#paneList, this.#controls);

  /** @type {Shortcut[]} */
  #shortcuts = [
    [["k"], "Keep, and go to the next episode", () => this.#judge("keep")],
    [["d"], "Drop, and go to the next episode", () => this.#judge("drop")],
    [["u"], "Take back the verdict", () => this.#mark(() => ({ verdict: undefined }))],
    [["i"], "Trim: start at this step", () => this.#trim("start")],
    [["o"], "Trim: end with this step", () => this.#trim("stop")],
    [["t"], "Task: begin a stretch here, or end and name it", () => this.#task()],
    [
      ["x"],
      "Clear the trim and the tasks",
      () => this.#mark(() => ({ trim: undefined, tasks: [] })),
    ],
    [["z"], "Undo the last mark", () => this.#undo()],
    [
      ["ArrowUp", "ArrowDown"],
      "Previous or next episode",
      ({ key }) => this.#turn(key === "ArrowUp" ? -1 : 1),
    ],
    [[" "], "Play or pause", () => this.#transport.toggle()],
    [["ArrowLeft", "ArrowRight"], "One step, or ten with Shift", (event) => this.#nudge(event)],
    [
      ["Home", "End"],
      "First or last step",
      ({ key }) => this.#transport.seek(key === "End" ? Infinity : 0),
    ],
    [
      [..."0123456789"],
      "Jump to that tenth",
      ({ key }) => this.#transport.seek(Math.round((this.#transport.length * Number(key)) / 10)),
    ],
    [
      ["-", "+", "="],
      "Slower or faster",
      ({ key }) => this.#transport.changeSpeed(key === "-" ? -1 : 1),
    ],
    [["c"], "Compare: pin this episode beside the next ones, or unpin", () => this.#pin()],
  ];

  /** @param {import("./viewer.js").Viewer} viewer */
  constructor(viewer) {
    this.viewer = viewer;
  }

  /** @returns {Shortcut[]} */
  get shortcuts() {
    const leave = () =>
      this.#taskStart === undefined ? this.viewer.go(TO_TABLE) : this.#beginTask();
    return [
      ...(this.#panes.length ? this.#shortcuts : []),
      [["Escape"], "Back to the table", leave],
    ];
  }

  get #episode() {
    return this.#panes[0].episode;
  }

  /** The step at the playhead, or the last one if that is past it. */
  get #step() {
    return Math.min(this.#transport.step, this.#episode.row.length - 1);
  }

  hide() {
    clearTimeout(this.#timer);
    this.#transport.stop();
    for (const pane of this.#panes.splice(0)) pane.close();
  }

  async show() {
    const indices = [...new Set([linked("episode"), linked("with")].filter(Boolean))];
    /** @type {Episode[]} */
    let episodes;
    try {
      episodes = await Promise.all(indices.map((i) => ask(`episodes/${indexIn(i)}`, listQuery())));
    } catch (error) {
      this.hide();
      const back = el("a", { href: link(TO_TABLE) }, "Back to the table");
      fill(this.#paneList, stateMessage("Cannot show this episode", messageOf(error), back));
      this.#list.hidden = this.#controls.hidden = true;
      return;
    }
    this.hide();
    const transport = this.#transport;
    const redrawPlots = () => {
      for (const pane of this.#panes) pane.drawPlots();
      this.#draw(); // the links to other episodes name the plots too
    };
    const { session } = this.viewer;
    this.#panes = episodes.map(
      (each) => new Pane(each, session, (t) => transport.seek(t), redrawPlots),
    );
    fill(this.#paneList, ...this.#panes.map((pane) => pane.element));
    this.#list.hidden = this.#controls.hidden = false;
    this.#taskStart = undefined;
    const { row, verdicts } = this.#episode;
    this.viewer.lastEpisode = row.episode;
    this.viewer.showVerdicts(verdicts);
    transport.load(this.#panes, linked("t") ? Number(linked("t")) || 0 : (row.mark.trim?.[0] ?? 0));
    if (!linked("t")) transport.play();
    this.#draw();
    this.#awaitScores();
  }

  /** Asks again for the episode's row until it has its quality scores. */
  #awaitScores() {
    const episode = this.#episode;
    const update = async () => {
      if (this.#panes[0]?.episode !== episode) return;
      Object.assign(episode, await ask(`episodes/${episode.row.episode}`, listQuery()));
      this.#draw();
      this.#awaitScores();
    };
    if (episode.scored.done < 1) {
      this.#timer = setTimeout(() => this.viewer.inTurn(update), SCORING_POLL_MS);
    }
  }

  /** Draws all that depends on the marks. */
  #draw() {
    const { row, nearby, place, total } = this.#episode;
    const links = nearby.map((each) => {
      const isCurrent = each.episode === row.episode;
      return el(
        "a",
        {
          href: link({ episode: each.episode, t: null }),
          ariaCurrent: `${isCurrent}`,
          tabIndex: -1,
        },
        el("b", {}, `${each.episode}`),
        el("span", { className: "muted" }, counted(each.length, "step")),
        markBadges((isCurrent ? row : each).mark),
      );
    });
    const where = `${number(place + 1)} of ${number(total)}`;
    const back = el(
      "a",
      { href: link(TO_TABLE), className: "back" },
      "‹ Table",
      el("span", {}, where),
    );
    fill(this.#list, back, el("div", {}, ...links));
    for (const { task } of row.mark.tasks ?? []) this.#usedTasks.add(task);
    /**
     * @param {string} label
     * @param {string} key
     */
    const action = (label, key, className = "") =>
      button(label, key, () => this.viewer.press(new KeyboardEvent("keydown", { key })), className);
    const isLast = place + 1 === total && row.mark.verdict;
    fill(
      this.#actions,
      action("Keep", "k", "keep"),
      action("Drop", "d", "drop"),
      action("Start here", "i"),
      action("End here", "o"),
      this.#taskStart === undefined
        ? action("Begin a task", "t")
        : action("End the task", "t", "on"),
      action("Clear", "x"),
      action("Undo", "z"),
      isLast && el("span", { className: "muted" }, "That was the last one."),
      linked("with")
        ? action(`Unpin ${linked("with")}`, "c", "on last")
        : action("Compare", "c", "last"),
    );
    this.#panes[0].drawFacts();
    this.#transport.drawMark(row, this.#taskStart);
    this.#transport.refresh();
  }

  /** @param {(mark: Mark) => Mark} changesTo */
  async #mark(changesTo) {
    await this.viewer.mark(this.#episode.row, changesTo);
    this.#draw();
  }

  /** @param {Verdict} verdict */
  async #judge(verdict) {
    await this.#mark(() => ({ verdict }));
    await this.#turn(1);
  }

  async #undo() {
    const episode = await this.viewer.undo();
    const t = episode === this.#episode.row.episode ? this.#transport.step : null;
    await this.viewer.go({ episode, t });
  }

  /** @param {number} by */
  async #turn(by) {
    const { row, nearby } = this.#episode;
    const next = nearby[nearby.findIndex((each) => each.episode === row.episode) + by];
    if (next) await this.viewer.go({ episode: next.episode, t: null });
  }

  /** @param {KeyboardEvent} event */
  #nudge({ key, shiftKey }) {
    const by = (key === "ArrowLeft" ? -1 : 1) * (shiftKey ? LONG_JUMP : 1);
    this.#transport.seek(this.#transport.step + by);
  }

  /**
   * Moves one end of the trim to the playhead. The other is lifted if it would leave no step.
   * @param {"start" | "stop"} end
   */
  #trim(end) {
    const { length } = this.#episode.row;
    const step = this.#step;
    return this.#mark((mark) => {
      let [start, stop] = mark.trim ?? [0, length];
      if (end === "start") [start, stop] = [step, stop > step ? stop : length];
      else [start, stop] = [start <= step ? start : 0, step + 1];
      return { trim: stop - start < length ? [start, stop] : undefined };
    });
  }

  /** @param {number} [step] Where a stretch begins. Without it, one that was begun is given up. */
  #beginTask(step) {
    this.#taskStart = step;
    this.#draw();
  }

  async #task() {
    if (this.#taskStart === undefined) return this.#beginTask(this.#step);
    const [start, last] = [this.#taskStart, this.#step].sort((a, b) => a - b);
    this.#transport.seek(this.#transport.step);
    this.#beginTask();
    const value = this.#panes[0].taskAt(start);
    const field = el("input", { value, ariaLabel: "Task", autofocus: true });
    field.setAttribute("list", "used-tasks");
    const used = [...this.#usedTasks].map((value) => el("option", { value }));
    const form = el(
      "form",
      { method: "dialog" },
      field,
      el("datalist", { id: "used-tasks" }, ...used),
      el("button", { value: "save" }, "Save"),
    );
    const answer = showDialog(`The task of steps ${start} to ${last}`, form);
    field.select();
    if ((await answer) !== "save") return;
    const stretch = { start, stop: last + 1, task: field.value.trim() };
    await this.#mark(({ tasks = [] }) => ({
      tasks: [...tasks.filter((each) => each.start < start || each.stop > stretch.stop), stretch],
    }));
  }

  async #pin() {
    if (linked("with")) return this.viewer.go({ with: null, t: null });
    const { row, nearby } = this.#episode;
    const place = nearby.findIndex((each) => each.episode === row.episode);
    const other = nearby[place + 1] ?? nearby[place - 1] ?? row;
    await this.viewer.go({ episode: other.episode, with: row.episode, t: null });
  }
}
