// The table of episodes, with its histograms and its filter.

import { ask, link, linked, listQuery, noteInLink, noterForThisVisit } from "./api.js";
import { factColumns, markBadges, percent, SCORES } from "./cells.js";
import { button, counted, dropDown, el, fill, messageOf, number, stateMessage } from "./dom.js";

const TYPING_MS = 150;
const SCORING_POLL_MS = 400;

/**
 * Returns a filter's text with new conditions on one column, in place of those that it had.
 * @param {string} text
 * @param {string} name
 * @param {string} conditions
 */
function withConditions(text, name, conditions) {
  const others = text.replace(new RegExp(`\\b${name} *[<>=!]+ *\\S*`, "g"), "");
  return `${others} ${conditions}`.replace(/ +/g, " ").trim();
}

/**
 * Makes a histogram, each of whose bars is a link to its episodes.
 * @param {Histogram} histogram
 * @param {string} title
 */
function histogramCard({ name, edges, all, shown }, title) {
  const most = Math.max(...all);
  const format = ["idle", "saturated"].includes(name) ? percent : number;
  const bars = all.map((count, bin) => {
    const conditions = `${name}>=${edges[bin]} ${name}<${edges[bin + 1]}`;
    const isChosen = linked("q").includes(conditions);
    const q = withConditions(linked("q"), name, isChosen ? "" : conditions);
    const title = `${counted(count, "episode")} from ${format(edges[bin])} to ${format(edges[bin + 1])}`;
    const parts = [count, shown[bin]].map((part) => {
      const made = el("span");
      made.style.height = part ? `max(2px, ${(100 * part) / most}%)` : "0";
      return made;
    });
    return count
      ? el("a", { href: link({ q, page: null }), title, tabIndex: -1 }, ...parts)
      : el("i");
  });
  const ends = [edges[0], edges[edges.length - 1]].map((edge) => el("span", {}, format(edge)));
  const caption = el("figcaption", {}, title);
  return el(
    "figure",
    { className: `card histogram of-${name}` },
    caption,
    el("div", { className: "bars" }, ...bars),
    el("div", { className: "ends muted" }, ...ends),
  );
}

/** @implements {Screenful} */
export class TableScreen {
  /** @type {Listing | undefined} */
  #listing;
  #cursor = 0;
  #timer = 0;
  #histograms = el("section", { className: "histograms" });
  #results = el("section", { className: "card results" });
  #pager = el("span", { className: "pager" });
  #search = el("input", {
    type: "search",
    ariaLabel: "Filter",
    spellcheck: false,
    placeholder: "Filter, as in  return<10  idle>30%  or words of a task",
  });

  /** @type {Shortcut[]} */
  shortcuts = [
    [
      ["ArrowUp", "ArrowDown"],
      "Choose an episode",
      ({ key }) => this.#move(key === "ArrowUp" ? -1 : 1),
    ],
    [
      ["ArrowLeft", "ArrowRight"],
      "Turn the page",
      ({ key }) => this.#turn(key === "ArrowLeft" ? -1 : 1),
    ],
    [
      ["Enter"],
      "Open the episode",
      () => this.#row && this.viewer.go({ episode: this.#row.episode }),
    ],
    [["k"], "Keep it", () => this.#judge("keep")],
    [["d"], "Drop it", () => this.#judge("drop")],
    [["u"], "Take back its verdict", () => this.#judge(undefined)],
    [["z"], "Undo the last mark", () => this.#undo()],
    [["/"], "Filter", () => this.#search.select()],
  ];

  /** @param {import("./viewer.js").Viewer} viewer */
  constructor(viewer) {
    this.viewer = viewer;
    const { note, hasSuccess, sources } = viewer.session;
    /** @param {string[]} words */
    const plain = (...words) => words.map((word) => [word, word]);
    /** @type {[string, string[][]][]} */
    const choices = [
      ["verdict", plain("none", "keep", "drop")],
      ["ending", plain("terminated", "truncated", "unfinished")],
      ["success", hasSuccess ? plain("yes", "no") : []],
      ["source", sources.length > 1 ? sources.map((name, i) => [`${i}`, `${i}: ${name}`]) : []],
    ];
    this.lists = choices
      .filter(([, options]) => options.length)
      .map(([name, options]) =>
        dropDown(name, [["", `Any ${name}`], ...options], (value) => {
          const q = withConditions(linked("q"), name, value && `${name}=${value}`);
          viewer.inTurn(() => viewer.go({ q, page: null }));
        }),
      );
    this.#search.oninput = () => {
      noteInLink({ q: this.#search.value, page: null });
      this.#cursor = 0;
      this.#showAgainAfter(TYPING_MS);
    };
    this.#search.onkeydown = (event) => {
      if (!["Enter", "Escape", "ArrowDown"].includes(event.key)) return;
      event.preventDefault();
      this.#search.blur();
      viewer.inTurn(() => this.show());
    };
    this.element = el(
      "div",
      { className: "table-screen" },
      note && el("p", { className: "note" }, note),
      this.#histograms,
      el("section", { className: "toolbar" }, this.#search, ...this.lists, this.#pager),
      this.#results,
    );
  }

  get #row() {
    return this.#listing?.rows[this.#cursor];
  }

  hide() {
    clearTimeout(this.#timer);
  }

  /** @param {number} milliseconds */
  #showAgainAfter(milliseconds) {
    clearTimeout(this.#timer);
    const show = () => this.element.isConnected && this.show();
    this.#timer = setTimeout(() => this.viewer.inTurn(show), milliseconds);
  }

  async show() {
    if (this.#search.value !== linked("q")) this.#search.value = linked("q");
    for (const list of this.lists) {
      list.value = linked("q").match(new RegExp(`\\b${list.title}=(\\w+)`))?.[1] ?? "";
    }
    const opened = this.viewer.lastEpisode < 0 ? null : this.viewer.lastEpisode;
    this.viewer.lastEpisode = -1;
    const page = Math.floor(Number(linked("page"))) || 0;
    const noteAfterAnswer = noterForThisVisit();
    try {
      this.#listing = await ask("episodes", { ...listQuery(), page, around: opened });
    } catch (error) {
      this.#listing = undefined;
      fill(this.#pager);
      fill(this.#results, stateMessage("Cannot list the episodes", messageOf(error)));
      return;
    }
    const listing = /** @type {Listing} */ (this.#listing);
    const place = listing.rows.findIndex((row) => row.episode === opened);
    this.#cursor =
      place >= 0 ? place : Math.max(0, Math.min(this.#cursor, listing.rows.length - 1));
    if (listing.page !== page) noteAfterAnswer({ page: listing.page || null });
    this.viewer.showVerdicts(listing.verdicts);
    this.#draw(listing);
    if (listing.scored.done < 1) this.#showAgainAfter(SCORING_POLL_MS);
  }

  /** @param {Listing} listing */
  #draw({ rows, histograms, scored, total, page, pageSize }) {
    const columns = [...factColumns(this.viewer.session), ...SCORES];
    /** @param {string} name */
    const titleOf = (name) => columns.find((each) => each.name === name)?.title ?? name;
    fill(this.#histograms, ...histograms.map((each) => histogramCard(each, titleOf(each.name))));
    const first = page * pageSize;
    const turns = [-1, 1].map((by) => {
      const turn = button(by < 0 ? "‹" : "›", "", () => this.viewer.inTurn(() => this.#turn(by)));
      const disabled = by < 0 ? !page : first + rows.length >= total;
      return Object.assign(turn, { disabled, ariaLabel: by < 0 ? "Previous page" : "Next page" });
    });
    fill(
      this.#pager,
      scored.done < 1 && el("span", { className: "busy" }, `Scoring ${percent(scored.done)}`),
      scored.error && el("span", { className: "alarming", title: scored.error }, "No scores"),
      total > 0 && `${number(first + 1)}–${number(first + rows.length)} of ${number(total)}`,
      ...turns,
    );
    if (!rows.length) {
      const everything = el("a", { href: link({ q: null }) }, "Show all episodes");
      const wait = scored.done < 1 && "The quality scores are still being worked out.";
      fill(this.#results, stateMessage("No episode matches", wait, everything));
      return;
    }
    /** @type {import("./cells.js").Column[]} */
    const all = [
      {
        name: "episode",
        title: "#",
        help: "The episode's index",
        cell: ({ episode }) => el("a", { href: link({ episode }), tabIndex: -1 }, `${episode}`),
      },
      {
        name: "verdict",
        title: "Mark",
        help: "",
        cell: (row) => markBadges(row.mark),
        isText: true,
      },
      ...columns,
    ];
    const lines = rows.map((row, place) => {
      const cells = all.map((each) =>
        el("td", { className: each.isText ? "text" : "" }, each.cell(row)),
      );
      const line = el("tr", { ariaCurrent: `${place === this.#cursor}` }, ...cells);
      line.onclick = ({ target }) => {
        if (!(target instanceof HTMLAnchorElement)) location.hash = link({ episode: row.episode });
      };
      return line;
    });
    const head = el("thead", {}, el("tr", {}, ...all.map(heading)));
    fill(this.#results, el("table", {}, head, el("tbody", {}, ...lines)));
  }

  /** @param {number} by */
  async #move(by) {
    const place = this.#cursor + by;
    if (!this.#listing?.rows[place]) return this.#turn(by, by < 0 ? Infinity : 0);
    this.#cursor = place;
    this.#results.querySelectorAll("tbody tr").forEach((line, index) => {
      line.ariaCurrent = `${index === place}`;
      if (index === place) line.scrollIntoView({ block: "nearest" });
    });
  }

  /** @param {number} by */
  async #turn(by, cursor = 0) {
    if (!this.#listing) return;
    const { page, pageSize, total } = this.#listing;
    if (page + by < 0 || (page + by) * pageSize >= total) return;
    this.#cursor = cursor;
    await this.viewer.go({ page: page + by });
  }

  async #undo() {
    this.viewer.lastEpisode = await this.viewer.undo();
    await this.show();
  }

  /** @param {Verdict | undefined} verdict */
  async #judge(verdict) {
    if (!this.#row) return;
    const { episode } = this.#row;
    await this.viewer.mark(this.#row, () => ({ verdict }));
    await this.show();
    // If the mark took the episode out of the list, the next one is at the cursor already.
    if (verdict && this.#row?.episode === episode) await this.#move(1);
  }
}

/**
 * Makes a column's heading, which is a link that sorts by it.
 * @param {import("./cells.js").Column} column
 */
function heading({ name, title, help, isText }) {
  const sort = linked("sort") || "episode";
  const order = { [name]: "ascending", [`-${name}`]: "descending" }[sort];
  const next = order === "descending" || (isText && !order) ? name : `-${name}`;
  const sorting = el(
    "a",
    { href: link({ sort: next, page: null }), title: `${help} (${name} in the filter)`.trim() },
    title,
  );
  return el("th", { className: isText ? "text" : "", ariaSort: order ?? null }, sorting);
}
