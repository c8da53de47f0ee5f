// The viewer: it shows the table or an episode, as the address says, and saves marks.

import { linked, request, visit } from "./api.js";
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
  /** @type {{episode: number, was: Mark, mark: Mark}[]} */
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
    // A letter that is held would otherwise mark many episodes.
    if (event.repeat && key.length === 1) return this.shortcuts.some(hasKey);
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
    visit(changes);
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
   * @param {(mark: Mark) => Mark} changesTo Called again if another tab has changed the mark.
   */
  async mark(row, changesTo) {
    for (;;) {
      const was = row.mark;
      const { mark, isSaved } = await this.#save(row.episode, was, { ...was, ...changesTo(was) });
      row.mark = mark;
      if (isSaved) return void this.#undoable.push({ episode: row.episode, was, mark });
    }
  }

  /** Takes back the last change to a mark, and returns its episode. */
  async undo() {
    const last = this.#undoable.at(-1);
    if (!last) throw new Error("There is nothing to undo since this page was loaded.");
    const { isSaved } = await this.#save(last.episode, last.mark, last.was);
    this.#undoable.pop();
    if (!isSaved) throw new Error(`Episode ${last.episode} was marked elsewhere since.`);
    return last.episode;
  }

  /**
   * @param {number} episode
   * @param {Mark} was
   * @param {Mark} mark
   * @returns {Promise<{mark: Mark, isSaved: boolean}>}
   */
  async #save(episode, was, mark) {
    const options = { method: "PUT", body: JSON.stringify({ ...mark, was }) };
    const response = await request(`episodes/${episode}/mark`, {}, options).catch((error) => {
      throw new Error(`The mark was not saved. ${messageOf(error)}`);
    });
    const answer = await response.json();
    showProblem("");
    this.showVerdicts(answer.verdicts);
    return answer;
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
