// Where things lie in the Marey graph, in pixels.

import { endOf, lanesOf, least, overlap, waitOf } from "marey/lanes.js";

/** @import { Span } from "marey/analysis.js" */
/** @import { Bar, Call, Spot } from "marey/lanes.js" */
/** @import { Step } from "marey/types.js" */

/** @typedef {{top: number, bottom: number}} Strip */
/** @typedef {Strip & Record<"host" | "work" | "calls" | "python" | "spans" | "memory" | "flops", Strip>} RowPlace */

export const [GUTTER, AXIS] = [168, 38];
/** Bands are merged into ribbons of about this width, unless a wider gap than the second lies between them. */
const [RIBBON, WIDEST_GAP] = [22, 6];
const LEVEL = 14;
const MOST_LEVELS = { python: 14, spans: 10 };
/** The pointer hits a bar from this far away. */
const REACH = 3;

export class Layout {
  /**
   * @param {Step} step
   * @param {Span} view
   * @param {number} width
   * @param {{withResources: boolean, stackRow: number}} options the row is -1 if none shows its stacks
   */
  constructor(step, view, width, { withResources, stackRow }) {
    this.step = step;
    this.view = view;
    this.stackRow = stackRow;
    this.right = Math.max(width - 12, GUTTER + 50);
    this.scale = (this.right - GUTTER) / (view.end - view.start);
    this.levels = { python: this.#levelsOf("python"), spans: this.#levelsOf("spans") };
    const size = Math.max(0.62, Math.min(1.7, 7 / step.rows.length));
    const hasCalls = step.bands.some((band) => band.kind === "transfer");
    let y = AXIS + 6;
    const take = (/** @type {number} */ height, above = 0) => {
      const top = height > 0 ? y + above : y;
      y = top + Math.round(height);
      return { top, bottom: y };
    };
    /** @type {RowPlace[]} */
    this.rows = step.rows.map((row, at) => {
      if (at > 0) take(26 * size);
      const host = take(row.host_bars.length > 0 ? 9 * size : 0);
      const [work, calls] = [take(15 * size), take(hasCalls ? 12 * size : 0)];
      const python = take(at === stackRow ? this.levels.python.count * LEVEL : 0, 6);
      const spans = take(at === stackRow ? this.levels.spans.count * LEVEL : 0, 6);
      const memory = take(withResources && row.memory.length > 0 ? 38 : 0, 2);
      const flops = take(withResources && row.flops.length > 0 ? 38 : 0, 2);
      return { top: host.top, bottom: y, host, work, calls, python, spans, memory, flops };
    });
    this.height = y + 14;
  }

  /**
   * The depths of a stack that are drawn. Their number stays the same at any zoom, so that nothing moves. Callers that
   * fill the whole view give way to their callees.
   * @param {"python" | "spans"} lane
   */
  #levelsOf(lane) {
    const calls = this.stackRow < 0 ? [] : lanesOf(this.step, this.stackRow)[lane];
    const depthBelow = (/** @type {Call[]} */ some) => some.reduce((most, call) => Math.max(most, call.depth + 1), 0);
    const outerCallers = (/** @type {Span} */ { start, end }) => {
      const filling = calls.filter((call) => overlap(call, { start, length: end - start }) >= 0.97 * (end - start));
      return Math.max(0, depthBelow(filling) - 1);
    };
    const depth = depthBelow(calls);
    const count = Math.min(MOST_LEVELS[lane], depth - outerCallers(this.step));
    return { first: Math.min(outerCallers(this.view), depth - count), count };
  }

  /**
   * The same places, for a part of the step.
   * @param {Step} step
   * @returns {Layout}
   */
  showing(step) {
    return Object.assign(Object.create(Layout.prototype), this, { step });
  }

  /** @param {number} time */
  x(time) {
    return GUTTER + (time - this.view.start) * this.scale;
  }

  /** @param {number} x */
  time(x) {
    return this.view.start + (x - GUTTER) / this.scale;
  }

  /**
   * Nothing for a call of the host's that is not drawn.
   * @param {Spot} spot
   * @returns {Strip | undefined}
   */
  stripOf({ row, lane, bar }) {
    if (lane !== "python" && lane !== "spans") return this.rows[row][lane === "gaps" ? "work" : lane];
    const level = bar.depth - this.levels[lane].first;
    if (row !== this.stackRow || level < 0 || level >= this.levels[lane].count) return undefined;
    const top = this.rows[row][lane].top + level * LEVEL;
    return { top, bottom: top + LEVEL };
  }

  /**
   * All that is drawn in a row, line by line from the top, and each line in order of time. The gaps are a line of their
   * own.
   * @param {number} row
   * @returns {Spot[][]}
   */
  linesOf(row) {
    const lanes = lanesOf(this.step, row);
    /** @type {Spot[][]} */
    const lines = [
      lanes.host.map((bar) => ({ row, lane: "host", bar })),
      lanes.work.map((bar) => ({ row, lane: "work", bar })),
      lanes.gaps.map((bar) => ({ row, lane: "gaps", bar })),
      lanes.calls.map((bar) => ({ row, lane: "calls", bar })),
    ];
    for (const lane of row === this.stackRow ? /** @type {const} */ (["python", "spans"]) : []) {
      const { first, count } = this.levels[lane];
      for (let depth = first; depth < first + count; depth++) {
        lines.push(lanes[lane].filter((bar) => bar.depth === depth).map((bar) => ({ row, lane, bar })));
      }
    }
    return lines.filter((line) => line.length > 0);
  }

  /**
   * The bar under a point, or one within a few pixels. Of several, an outlier wins, and then the shortest.
   * @param {number} x
   * @param {number} y
   * @returns {Spot | undefined}
   */
  spotAt(x, y) {
    if (x < GUTTER || x > this.right || y < AXIS) return undefined;
    const away = (/** @type {Strip | undefined} */ strip) =>
      strip ? Math.max(strip.top - y, y - strip.bottom) : Number.POSITIVE_INFINITY;
    const row = least([...this.rows.keys()], (at) => away(this.rows[at])) ?? 0;
    const lines = this.linesOf(row).filter(([first]) => first.lane !== "gaps");
    const line = least(lines, ([first]) => away(this.stripOf(first))) ?? [];
    if (line.length === 0 || away(this.stripOf(line[0])) > 13) return undefined;

    const distance = (/** @type {Bar} */ bar) => Math.max(0, this.x(bar.start) - x, x - this.x(endOf(bar)));
    const waiting = line.find(({ lane, bar }) => lane === "calls" && bar.wait && distance(waitOf(bar)) === 0);
    const near = line.filter(({ bar }) => distance(bar) < REACH);
    const handicap = (/** @type {Spot} */ { bar }) => ("outlier" in bar ? distance(bar) / 3 - 0.5 : distance(bar));
    const spot = waiting ?? least(near, (it) => handicap(it) + it.bar.length * 1e-12);
    if (line[0].lane !== "work" || (spot && handicap(spot) <= 0)) return spot;
    const gap = this.#gapAt(row, this.time(x));
    return gap && (!spot || gap.bar.length * this.scale > REACH) ? gap : spot;
  }

  /**
   * @param {number} row
   * @param {number} moment at which the row has no work
   * @returns {Spot | undefined}
   */
  #gapAt(row, moment) {
    const { gaps, work, host } = lanesOf(this.step, row);
    const listed = gaps.find((gap) => gap.start <= moment && moment <= endOf(gap));
    if (listed) return { row, lane: "gaps", bar: listed };
    if (gaps.length + host.length === 0 && this.step.rows[row].ranks.length === 1) return undefined;
    const start = work.reduce(
      (last, cell) => (cell.start < moment ? Math.max(last, endOf(cell)) : last),
      this.step.start,
    );
    const end = work.find((cell) => cell.start >= moment)?.start ?? this.step.end;
    return { row, lane: "gaps", bar: { start, length: end - start, cause: "unlisted" } };
  }

  /** For each band, the first band of the ribbon that it is drawn in at this zoom. */
  ribbons() {
    const { bands } = this.step;
    const firsts = new Int32Array(bands.length);
    let width = 0;
    for (const [at, { gap, usual }] of bands.entries()) {
      const own = ((gap ?? 0) + usual) * this.scale;
      const merges = gap !== undefined && gap * this.scale < WIDEST_GAP && width < RIBBON && own < RIBBON;
      [firsts[at], width] = merges ? [firsts[at - 1], width + own] : [at, usual * this.scale];
    }
    return firsts;
  }
}
