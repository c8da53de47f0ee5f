// What a person holds: keys, the mouse and a gamepad, by the names that a file of controls uses.

/** The keys that the buttons of a standard gamepad press, by the buttons' indices. */
const PAD_KEYS = {
  0: ["pad-a", "space"],
  1: ["pad-b"],
  2: ["pad-x"],
  3: ["pad-y"],
  4: ["pad-lb", "shift"],
  5: ["pad-rb", "period"],
  6: ["pad-lt"],
  7: ["pad-rt"],
  8: ["backspace"],
  9: ["enter"],
  12: ["up"],
  13: ["down"],
  14: ["left"],
  15: ["right"],
};
const STICKS = ["left-x", "left-y", "right-x", "right-y"];
const TILT_THAT_PRESSES = 0.5;

/**
 * Returns a key's name. A letter goes by what is printed on it, and other keys by their place.
 * @param {KeyboardEvent} event
 */
export function keyName({ key, code }) {
  const name = /^[a-z]$/i.test(key)
    ? key
    : code.replace(/^(Arrow|Digit|Numpad|Key)|(?<=Shift).*/, "");
  return name.toLowerCase();
}

export class Hands {
  /** @type {Map<string, string>} The name of each key that is down, by what holds it. */
  #held = new Map();
  /** @type {Set<string>} The keys that were pressed since the last step, however briefly. */
  #tapped = new Set();
  /** @type {Record<string, number>} */
  #analogs = {};

  /**
   * @param {HTMLCanvasElement} screen
   * @param {(key: string) => void} onPress Called for a button of the mouse or the gamepad.
   */
  constructor(screen, onPress) {
    this.onPress = onPress;
    addEventListener("keyup", ({ code }) => this.#held.delete(code));
    addEventListener("pointerup", () => this.#held.delete("mouse"));
    addEventListener("blur", () => this.#held.clear());
    addEventListener("pointermove", (event) => this.#follow(event, screen));
    screen.onpointerdown = (event) => {
      this.#follow(event, screen);
      this.hold("mouse", "click");
      onPress("click");
    };
  }

  /**
   * Notes where the mouse is in the picture, which may not fill its element.
   * @param {PointerEvent} event
   * @param {HTMLCanvasElement} screen
   */
  #follow({ clientX, clientY }, screen) {
    const { left, top, width, height } = screen.getBoundingClientRect();
    const zoom = Math.min(width / screen.width, height / screen.height);
    if (!zoom) return;
    this.#analogs["mouse-x"] = (2 * (clientX - left) - width) / (zoom * screen.width);
    this.#analogs["mouse-y"] = (2 * (clientY - top) - height) / (zoom * screen.height);
  }

  /**
   * @param {string} holder
   * @param {string} key
   */
  hold(holder, key) {
    this.#held.set(holder, key);
    this.#tapped.add(key);
  }

  /** Reads the gamepad, which sends no events. Its left stick also presses the arrows. */
  poll() {
    const pad = navigator.getGamepads?.().find(Boolean);
    const [x = 0, y = 0] = pad?.axes ?? [];
    STICKS.forEach((name, index) => {
      this.#analogs[name] = (pad?.axes[index] ?? 0) * (name.endsWith("y") ? -1 : 1);
    });
    const tilts = { left: -x, right: x, up: -y, down: y };
    const down = Object.entries(PAD_KEYS)
      .flatMap(([index, keys]) => (pad?.buttons[Number(index)]?.pressed ? keys : []))
      .concat(
        Object.entries(tilts).flatMap(([key, tilt]) => (tilt > TILT_THAT_PRESSES ? [key] : [])),
      );
    for (const [holder, key] of this.#held) {
      if (holder === `pad ${key}` && !down.includes(key)) this.#held.delete(holder);
    }
    for (const key of down.filter((each) => !this.#held.has(`pad ${each}`))) {
      this.hold(`pad ${key}`, key);
      this.onPress(key);
    }
  }

  /** @param {string} key */
  holds(key) {
    return [...this.#held.values()].includes(key);
  }

  forgetTaps() {
    this.#tapped.clear();
  }

  /** Returns what to send for one step. The key that was pressed last comes last. */
  forStep() {
    const earlier = [...this.#held.values()].filter((key) => !this.#tapped.has(key));
    const keys = [...new Set([...earlier, ...this.#tapped])];
    this.forgetTaps();
    return { keys, analogs: this.#analogs };
  }
}
