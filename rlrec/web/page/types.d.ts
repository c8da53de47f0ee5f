// What the server sends. `commands/view/answers.py` and `recording/play/loop.py` make these.

type Verdict = "keep" | "drop";
type Verdicts = Record<Verdict, number>;
type TaskStretch = { start: number; stop: number; task: string };
type Mark = { verdict?: Verdict; trim?: [number, number]; tasks?: TaskStretch[] };
type Score = "idle" | "jerk" | "saturated" | "unusual_length" | "unusual_return" | "duplicate_of";
type Scored = { done: number; error?: string };
/** A camera's path is empty if its frames are drawn by replay. `strip` counts a strip's frames. */
type Camera = { path: string; strip: number };
type Plottable = { path: string; size: number; lines: string[] };
type Histogram = { name: string; edges: number[]; all: number[]; shown: number[] };

type Row = Record<Score | "return" | "success", number | null> & {
  episode: number;
  length: number;
  source: number;
  ending: string;
  task: string;
  mark: Mark;
};

type Session = {
  mode: "view" | "play";
  name: string;
  episodes: number;
  steps: number;
  note: string | null;
  sources: string[];
  hasTasks: boolean;
  hasSuccess: boolean;
  cameras: Camera[];
  plottable: Plottable[];
  marksPath: string;
  command: string;
  verdicts: Verdicts;
};

type Listing = {
  total: number;
  page: number;
  pageSize: number;
  rows: Row[];
  histograms: Histogram[];
  scored: Scored;
  verdicts: Verdicts;
};

type Episode = {
  row: Row;
  nearby: Row[];
  place: number;
  total: number;
  fps: number;
  laterTasks: { step: number; task: string }[];
  scored: Scored;
  verdicts: Verdicts;
};

type Control = { label: string; chords: string[][]; analog?: string };

/** One try at an episode. */
type Take = {
  phase: "playing" | "ended";
  take: number;
  name: string;
  task: string | null;
  controls: Control[];
  isTurnBased: boolean;
  isExpert: boolean;
  rate: number;
  done: number;
  total: number;
  unit: string;
  canDiscard: boolean;
  wasRejected: boolean;
  step: number;
  ticks: number;
  return: number | null;
  hasSucceeded: boolean;
  isActing: boolean;
};
type PlayState = Take | { phase: "starting" } | { phase: "done" | "stopped"; output: string };

/** Some keys by their `KeyboardEvent.key`, what they do in words, and the function that does it. */
type Shortcut = [keys: string[], does: string, run: (event: KeyboardEvent) => unknown];

/** What fills the page below its header. */
type Screenful = {
  element: HTMLElement;
  shortcuts: Shortcut[];
  show(): Promise<void>;
  hide(): void;
};
