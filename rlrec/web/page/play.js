// The screen on which a person plays. It is the clock: each step needs a tick from it.

import { button, dropDown, el, fill, find, keycap, number, stateMessage } from "./dom.js";
import { Hands, keyName } from "./hands.js";

const REPLACED = 4000;
const RECONNECT_MS = 1000;
/** Ticks may run this far ahead of the answers, so that a slow link does not slow the game. */
const SECONDS_UNANSWERED = 0.25;
const PAUSE_AFTER_SILENCE_MS = 2000;
const SPEEDS = [0.1, 0.25, 0.5, 1];
const SHARP_BELOW = 257;

export class PlayScreen {
  /** @type {WebSocket | undefined} */
  #socket;
  /** @type {Take | undefined} The take, unless the page is waiting for one. */
  #take;
  /** The take that the last command ended, of which late news may still arrive. */
  #givenUp = 0;
  #isRunning = false;
  #isOver = false;
  #ticks = 0;
  #dueTicks = 0;
  #lastFrameAt = 0;
  #waitingSince = 0;
  #pictures = Promise.resolve();
  #screen = el("canvas");
  #message = el("div", { className: "message" });
  #score = el("dl", { className: "score" });
  #controls = el("dl", { className: "keys" });
  #buttons = el("div", { className: "actions" });
  #task = el("p", { className: "task" });
  #hands = new Hands(this.#screen, (key) => this.#onPress(key));
  #speed = dropDown(
    "Speed",
    SPEEDS.map((speed) => [`${speed}`, speed === 1 ? "Real time" : `${speed}× real time`]),
    () => {},
  );

  /** @type {Shortcut[]} */
  shortcuts = [
    [["Enter"], "Start, pause, go on, or keep an episode that has ended", () => this.#enter()],
    [["Escape"], "Pause", () => this.#setRunning(false)],
    [["r", "Backspace"], "Try again from the same start", () => this.#command("retry")],
    [["x", "Delete"], "Discard, and go on with another start", () => this.#discard()],
  ];

  constructor() {
    this.#speed.value = "1";
    const picture = el("figure", { className: "frames" }, this.#screen);
    const stage = el("div", { className: "stage" }, this.#task, picture, this.#message);
    const controls = el("section", { className: "card" }, el("h2", {}, "Controls"), this.#controls);
    const state = el("section", { className: "card" }, this.#score, this.#speed, this.#buttons);
    fill(
      find("main"),
      el("div", { className: "play-screen" }, stage, el("aside", {}, state, controls)),
    );
    this.#speed.onfocus = () => this.#setRunning(false);
    addEventListener("blur", () => this.#setRunning(false));
    document.addEventListener("visibilitychange", () => this.#setRunning(false));
    this.#wait("Connecting…");
    this.#connect();
    requestAnimationFrame((now) => this.#onFrame(now));
  }

  #connect() {
    const socket = new WebSocket(new URL("api/play", location.href).href.replace("http", "ws"));
    [this.#socket, this.#givenUp] = [socket, 0]; // the last command may have been lost
    socket.onmessage = ({ data }) => {
      this.#waitingSince = performance.now();
      if (typeof data === "string") this.#onState(JSON.parse(data));
      else this.#pictures = this.#pictures.then(() => this.#drawPicture(data));
    };
    socket.onclose = ({ code }) => {
      if (this.#isOver) return;
      if (code === REPLACED) return this.#wait("Another tab is playing", "Reload to play here.");
      this.#wait(
        "The connection is lost",
        "Nothing is recorded meanwhile. If rlrec was started again, open its new address.",
      );
      setTimeout(() => this.#connect(), RECONNECT_MS);
    };
  }

  /** @param {Blob} file */
  async #drawPicture(file) {
    const image = await createImageBitmap(file);
    const { width, height } = image;
    Object.assign(this.#screen, { width, height, className: width < SHARP_BELOW ? "sharp" : "" });
    this.#screen.getContext("2d")?.drawImage(image, 0, 0);
    image.close();
  }

  /**
   * Stops the clock and shows a message, until the server sends a take.
   * @param {string} title
   */
  #wait(title, detail = "") {
    [this.#take, this.#isRunning] = [undefined, false];
    fill(this.#message, stateMessage(title, detail));
    fill(this.#buttons);
  }

  /** @param {PlayState} state */
  #onState(state) {
    if ("output" in state) {
      this.#isOver = true;
      for (const part of ["#facts", "#status"]) fill(find(part));
      if (state.phase === "done") this.#wait("All done", `rlrec is writing ${state.output}.`);
      else this.#wait("rlrec has stopped", "The kept episodes are safe. The terminal says more.");
    } else if ("take" in state) {
      const before = this.#take;
      if (state.take === this.#givenUp) return;
      this.#take = state;
      if (state.take !== before?.take) this.#begin(state);
      if (state.take !== before?.take || state.phase !== before.phase) this.#setRunning(false);
      this.#drawScore(state);
    }
  }

  /** @param {Take} take */
  #begin({ name, task, done, total, unit, ticks, controls, isExpert, isTurnBased }) {
    this.#ticks = ticks;
    document.title = `${name} · rlrec`;
    fill(find("#name"), name);
    fill(find("#facts"), `${number(done)} of ${number(total)} ${unit} kept`);
    fill(find("#status"), el("progress", { max: total, value: done }));
    fill(this.#task, task);
    this.#speed.hidden = isTurnBased;
    const single = new Set(
      controls.flatMap(({ chords }) => chords.filter((c) => c.length === 1).flat()),
    );
    // A chord of keys that are listed alone explains itself.
    const listed = controls.filter(
      ({ chords, analog }) =>
        analog || chords.some((c) => c.length === 1 || !c.every((key) => single.has(key))),
    );
    /** @type {Control} */
    const ofExpert = isTurnBased
      ? { label: "let the policy move", chords: [["period"]] }
      : { label: "take over (or hold any control)", chords: [["shift"]] };
    const rows = [...listed, ...(isExpert ? [ofExpert] : [])].flatMap(
      ({ label, chords, analog }) => {
        const caps = chords.map((chord) =>
          el("span", {}, ...chord.map((key) => Object.assign(keycap(key), { title: key }))),
        );
        const stick = analog?.replace(/^(left|right)-/, "$1 stick ").replace("-", " ");
        return [
          el("dt", {}, ...caps),
          el("dd", {}, label, stick && el("small", { className: "muted" }, stick)),
        ];
      },
    );
    fill(this.#controls, ...rows);
  }

  /** @param {Take} take */
  #drawScore(take) {
    const pairs = [
      ["Step", number(take.step)],
      ["Return", number(take.return)],
      ...(take.hasSucceeded ? [["Success", "yes"]] : []),
      ...(take.isExpert ? [["Acting", take.isActing ? "you" : "policy"]] : []),
    ];
    fill(
      this.#score,
      ...pairs.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))),
    );
    if (this.#isRunning) {
      const needsInput = take.ticks > 0 && !take.step;
      fill(this.#message, needsInput && stateMessage("Ready", "It starts with your first move."));
    }
  }

  /** @param {boolean} isRunning */
  #setRunning(isRunning) {
    const take = this.#take;
    if (!take) return;
    const hasEnded = take.phase === "ended";
    this.#isRunning = isRunning && !hasEnded && !take.isTurnBased;
    this.#dueTicks = 1;
    this.#waitingSince = performance.now();
    let [title, hint, label] = ["Paused", "Press Enter to go on.", "Go on"];
    if (hasEnded)
      [title, hint, label] = ["The episode has ended", "Press Enter to keep it.", "Keep"];
    else if (take.isTurnBased) {
      hint = `Each key makes one move.${take.isExpert ? " The full stop lets the policy make one." : ""}`;
      [title, label] = ["Your move", ""];
    } else if (this.#isRunning) [title, hint, label] = ["", "", "Pause"];
    else if (!take.step)
      [title, hint, label] = ["Ready", "Press Enter or a control to start.", "Start"];
    const rejection =
      take.wasRejected && !take.step && "The last episode did not meet the conditions.";
    fill(this.#message, stateMessage(title, rejection, hint));
    fill(
      this.#buttons,
      label && button(label, "Enter", () => this.#enter(), hasEnded ? "keep" : "on"),
      button("Try again", this.#isFree("r") ? "r" : "Backspace", () => this.#command("retry")),
      take.canDiscard &&
        button("Discard", this.#isFree("x") ? "x" : "Delete", () => this.#discard(), "drop"),
    );
  }

  /** @param {string} key */
  #isControl(key) {
    const usesMouse = this.#take?.controls.some(({ analog }) => analog?.startsWith("mouse"));
    const isListed = this.#take?.controls.some(({ chords }) => chords.flat().includes(key));
    const isPolicysMove = key === "period" && this.#take?.isExpert && this.#take.isTurnBased;
    return isListed || isPolicysMove || (key === "click" && usesMouse);
  }

  /**
   * Returns whether a key may be a shortcut now. In play, a finger can slip onto a letter.
   * @param {string} key
   */
  #isFree(key) {
    const isInPlay = this.#isRunning || (this.#take?.isTurnBased && this.#take.phase === "playing");
    return !(this.#isControl(key) || (isInPlay && key.length === 1));
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const key = keyName(event);
    const isUsed = this.#isControl(key) || Boolean(this.#shortcutOf(key));
    const isAnotherMove = this.#take?.isTurnBased && this.#take.phase === "playing";
    const mayRepeat = isAnotherMove && (this.#isControl(key) || key === "period");
    if (event.repeat && !(mayRepeat && this.#take?.step && this.#ticks <= this.#take.ticks)) {
      return isUsed;
    }
    this.#hands.hold(event.code, key);
    this.#onPress(key);
    return isUsed;
  }

  /** @param {string} key */
  #shortcutOf(key) {
    return this.shortcuts.find(([keys]) => keys.some((each) => each.toLowerCase() === key));
  }

  /** @param {string} key */
  #onPress(key) {
    const take = this.#take;
    if (this.#isFree(key)) this.#shortcutOf(key)?.[2](new KeyboardEvent("keydown"));
    else if (!this.#isControl(key)) return;
    else if (take?.isTurnBased && take.phase === "playing") this.#tick();
    else if (take && !take.step && !this.#isRunning) this.#setRunning(true);
  }

  #enter() {
    const take = this.#take;
    this.#hands.forgetTaps();
    if (take?.phase === "ended") this.#command("keep");
    else if (!take?.isTurnBased) this.#setRunning(!this.#isRunning);
  }

  #discard() {
    if (this.#take?.canDiscard) this.#command("discard");
  }

  /** @param {"keep" | "retry" | "discard"} command */
  #command(command) {
    if (!this.#take) return;
    this.#givenUp = this.#take.take;
    this.#socket?.send(JSON.stringify({ take: this.#take.take, command }));
    this.#hands.forgetTaps();
    this.#wait("One moment…");
  }

  #tick() {
    if (this.#ticks <= (this.#take?.ticks ?? 0)) this.#waitingSince = performance.now();
    this.#ticks++;
    this.#socket?.send(JSON.stringify({ take: this.#take?.take, ...this.#hands.forStep() }));
  }

  /** @param {number} now */
  #onFrame(now) {
    requestAnimationFrame((next) => this.#onFrame(next));
    const seconds = (now - this.#lastFrameAt) / 1000;
    this.#lastFrameAt = now;
    this.#hands.poll();
    for (const cap of this.#controls.querySelectorAll("kbd")) {
      cap.classList.toggle("on", this.#hands.holds(cap.title));
    }
    const take = this.#take;
    if (!take || !this.#isRunning) return;
    const isWaiting = this.#ticks > take.ticks;
    const isSilent = isWaiting && now - this.#waitingSince > PAUSE_AFTER_SILENCE_MS;
    if (isSilent || document.querySelector("dialog")) return this.#setRunning(false);
    const rate = take.rate * Number(this.#speed.value);
    const mostAhead = Math.ceil(rate * SECONDS_UNANSWERED) + 1;
    this.#dueTicks += Math.min(seconds, SECONDS_UNANSWERED) * rate;
    for (; this.#dueTicks >= 1; this.#dueTicks--) {
      if (this.#ticks - take.ticks < mostAhead) this.#tick();
    }
  }
}
