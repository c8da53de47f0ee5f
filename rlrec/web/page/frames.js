// One camera's frames of an episode, fetched in strips as they are needed.

import { linked, request } from "./api.js";
import { el, fill, messageOf, stateMessage } from "./dom.js";

const MOST_REQUESTS = 3;
const KEPT_STRIPS = 48;
const SHARP_BELOW = 129;

export class Frames {
  /** @type {Map<number, {image: ImageBitmap | null, count: number}>} */
  #strips = new Map();
  /** @type {Set<number>} */
  #requested = new Set();
  #aborter = new AbortController();
  #step = 0;
  #ahead = 0;
  #hasFailed = false;
  #canvas = el("canvas");

  /**
   * @param {Row} row
   * @param {Camera} camera
   */
  constructor(row, camera) {
    this.row = row;
    this.camera = camera;
    const name = camera.path.replace(/^observations\/?(pixels\/)?/, "");
    const caption = camera.path ? name : "drawn by replay";
    const waiting = el("span", { className: "busy" }, camera.path ? "Loading" : "Drawing");
    const figcaption = caption && el("figcaption", {}, caption);
    this.element = el("figure", { className: "frames" }, this.#canvas, waiting, figcaption);
  }

  /**
   * Returns whether playing can go on to a step without waiting.
   * @param {number} step
   */
  has(step) {
    return this.#hasFailed || this.#strips.has(this.#stripOf(step));
  }

  /** @param {number} step */
  #stripOf(step) {
    return Math.floor(Math.min(step, this.row.length) / this.camera.strip);
  }

  /**
   * Draws a step's frame, now or once it arrives, and fetches those of the steps `ahead` of it.
   * @param {number} step
   * @param {number} ahead
   */
  show(step, ahead) {
    [this.#step, this.#ahead] = [step, ahead];
    if (this.#hasFailed || this.#aborter.signal.aborted) return;
    const first = this.#stripOf(step);
    const last = Math.min(this.#stripOf(step + ahead + this.camera.strip), first + KEPT_STRIPS / 2);
    for (let index = first; index <= last && this.#requested.size < MOST_REQUESTS; index++) {
      if (!this.#strips.has(index) && !this.#requested.has(index)) this.#fetch(index);
    }
    const strip = this.#strips.get(first);
    this.element.ariaBusy = `${!strip}`;
    if (!strip?.image) return;
    const { width } = strip.image;
    const height = strip.image.height / strip.count;
    const frame = Math.min(step - first * this.camera.strip, strip.count - 1);
    Object.assign(this.#canvas, { width, height, className: width < SHARP_BELOW ? "sharp" : "" });
    this.#canvas.getContext("2d")?.drawImage(strip.image, 0, -frame * height);
  }

  /** @param {number} index */
  async #fetch(index) {
    const { episode } = this.row;
    const beside = [linked("episode"), linked("with")].find((each) => each !== `${episode}`);
    const { signal } = this.#aborter;
    this.#requested.add(index);
    try {
      const parameters = { camera: this.camera.path, beside };
      const response = await request(`episodes/${episode}/strips/${index}`, parameters, { signal });
      const count = Number(response.headers.get("X-Frames"));
      const image = count ? await createImageBitmap(await response.blob()) : null;
      this.#strips.set(index, { image, count });
    } catch (error) {
      this.#hasFailed = true;
      this.element.ariaBusy = "false";
      this.element.classList.add("failed");
      fill(this.element, stateMessage("No picture", messageOf(error)));
    }
    this.#requested.delete(index);
    this.#forgetFarthest();
    this.show(this.#step, this.#ahead);
  }

  #forgetFarthest() {
    if (this.#strips.size <= KEPT_STRIPS) return;
    const here = this.#stripOf(this.#step);
    const [index] = [...this.#strips.keys()].sort(
      (a, b) => Math.abs(b - here) - Math.abs(a - here),
    );
    this.#strips.get(index)?.image?.close();
    this.#strips.delete(index);
  }

  close() {
    this.#aborter.abort();
    for (const { image } of this.#strips.values()) image?.close();
  }
}
