// The viewer: it shows the table or an episode, as the address says, and saves marks.

import { link, linked, request } from "./api.js";
import {
  button,
  counted,
  el,
  fill,
  find,
  messageOf,
  number,
  showDialog,
  showProblem,
  stateMessage,
} from "./dom.js";
import { ReviewScreen } from "./review.js";
import { TableScreen } from "./table.js";

export class Viewer {
  /** @type {Screenful | undefined} */
  #screen;
  /** @type {Promise<unknown>} */
  #queue = Promise.resolve();
  /** @type {{episode: number, mark: Mark}[]} */
  #undoable = [];
  /** The episode that was opened last, at which the table's cursor then stands. */
  lastEpisode = -1;

  /** @param {Session} session */
  constructor(session) {
    this.session = session;
    document.title = `${session.name} · rlrec`;
    fill(find("#name"), session.name);
    const counts = [counted(session.episodes, "episode"), counted(session.steps, "step")];
    fill(find("#facts"), counts.join(" · "));
    if (!session.episodes) {
      const advice = "To see new ones, start rlrec view again.";
      fill(find("main"), stateMessage("No episodes yet", session.note, advice));
      return;
    }
    this.table = new TableScreen(this);
    this.review = new ReviewScreen(this);
    this.showVerdicts(session.verdicts);
    addEventListener("hashchange", () => this.inTurn(() => this.#show()));
    this.inTurn(() => this.#show());
  }

  get shortcuts() {
    return this.#screen?.shortcuts ?? [];
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    /** @param {Shortcut} shortcut */
    const hasKey = ([keys]) => keys.includes(key);
    // A key that is pressed while the next episode loads is meant for that episode.
    this.inTurn(() => this.shortcuts.find(hasKey)?.[2](event));
    return this.shortcuts.some(hasKey);
  }

  /**
   * Runs a command once those before it are done, and shows its error if it fails.
   * @param {() => unknown} command
   */
  inTurn(command) {
    this.#queue = this.#queue.then(command).catch((error) => showProblem(messageOf(error)));
  }

  /**
   * Shows something else, as a new entry in the history.
   * @param {import("./api.js").Parameters} changes
   */
  go(changes) {
    history.pushState(null, "", link(changes));
    return this.#show();
  }

  async #show() {
    const screen = /** @type {Screenful} */ (linked("episode") ? this.review : this.table);
    await screen.show();
    showProblem("");
    if (screen !== this.#screen) {
      this.#screen?.hide();
      fill(find("main"), screen.element);
      this.#screen = screen;
    }
    screen.element.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  }

  /**
   * Changes an episode's mark, and resolves once the file has it.
   * @param {Row} row
   * @param {Mark} changes
   */
  async mark(row, changes) {
    const before = row.mark;
    row.mark = await this.#save(row.episode, { ...before, ...changes });
    this.#undoable.push({ episode: row.episode, mark: before });
  }

  /** Takes back the last change to a mark, and returns its episode. */
  async undo() {
    const last = this.#undoable.at(-1);
    if (last) await this.#save(last.episode, last.mark);
    return this.#undoable.pop()?.episode;
  }

  /**
   * @param {number} episode
   * @param {Mark} mark
   * @returns {Promise<Mark>}
   */
  async #save(episode, mark) {
    const options = { method: "PUT", body: JSON.stringify(mark) };
    const response = await request(`episodes/${episode}/mark`, {}, options).catch((error) => {
      throw new Error(`The mark was not saved. ${messageOf(error)}`);
    });
    const saved = await response.json();
    showProblem("");
    this.showVerdicts(saved.verdicts);
    return saved.mark;
  }

  /** @param {Verdicts} verdicts */
  showVerdicts({ keep, drop }) {
    const { marksPath, command } = this.session;
    const explain = () =>
      showDialog(
        "Apply the marks",
        el("p", {}, "Each mark is saved at once in ", el("code", {}, marksPath), "."),
        el("p", {}, "The dataset is never changed. To write a copy with the marks applied, run:"),
        el("pre", {}, command),
      );
    fill(
      find("#status"),
      el("span", { className: "badge keep" }, `${number(keep)} kept`),
      el("span", { className: "badge drop" }, `${number(drop)} dropped`),
      button("Apply…", "", explain),
    );
  }
}
