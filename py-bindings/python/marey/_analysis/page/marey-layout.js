// Where things lie in the Marey graph, in pixels.

/** @import { Span } from "marey/analysis.js" */
/** @import { Cell, HostBar, LaneName, Step } from "marey/types.js" */

/** @typedef {{top: number, bottom: number}} Strip */
/** @typedef {Strip & Record<LaneName | "resources", Strip>} RowPlace */
/** @typedef {{row: number, lane: LaneName, bar: Cell | HostBar}} Spot */

export const [GUTTER, AXIS] = [168, 38];
/** Bands are merged into ribbons of about this width, unless a wider gap than the second lies between them. */
const [RIBBON, WIDEST_GAP] = [22, 6];

export class Layout {
  /**
   * @param {Step} step
   * @param {Span} view
   * @param {number} width
   * @param {boolean} withResources
   */
  constructor(step, view, width, withResources) {
    this.step = step;
    this.view = view;
    this.right = Math.max(width - 12, GUTTER + 50);
    this.scale = (this.right - GUTTER) / (view.end - view.start);
    const size = Math.max(0.62, Math.min(1.7, 7 / step.rows.length));
    const hasCalls = step.bands.some((band) => band.kind === "transfer");
    let y = AXIS + 6;
    const take = (/** @type {number} */ height) => {
      const top = y;
      y += Math.round(height);
      return { top, bottom: y };
    };
    /** @type {RowPlace[]} */
    this.rows = step.rows.map((row, at) => {
      if (at > 0) take(26 * size);
      const host = take(row.host_bars.length > 0 ? 9 * size : 0);
      const [work, calls] = [take(15 * size), take(hasCalls ? 12 * size : 0)];
      const resources = take(withResources && row.memory.length + row.flops.length > 0 ? 36 : 0);
      return { top: host.top, bottom: y, host, work, calls, resources };
    });
    this.height = y + 14;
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
   * In order of their starts.
   * @param {number} row
   * @param {LaneName} lane
   * @returns {(Cell | HostBar)[]}
   */
  bars(row, lane) {
    const { cells, host_bars } = this.step.rows[row];
    if (lane === "host") return host_bars;
    return cells.filter((cell) => (this.step.bands[cell.band].kind === "transfer") === (lane === "calls"));
  }

  /**
   * The bar under a point, or one within a few pixels. Of several, an outlier wins, and then the shortest.
   * @param {number} x
   * @param {number} y
   * @returns {Spot | undefined}
   */
  spotAt(x, y) {
    const away = (/** @type {Strip} */ strip) =>
      strip.top === strip.bottom ? 1e9 : Math.max(strip.top - y, y - strip.bottom);
    const row = least([...this.rows.keys()], (at) => away(this.rows[at])) ?? 0;
    const lane =
      least(/** @type {LaneName[]} */ (["work", "calls", "host"]), (it) => away(this.rows[row][it])) ?? "work";
    const distance = (/** @type {Cell | HostBar} */ bar) =>
      Math.max(0, this.x(bar.start) - x, x - this.x(bar.start + bar.length));
    const near = this.bars(row, lane).filter((bar) => distance(bar) < 3);
    const bar = least(near, (it) => ("outlier" in it ? distance(it) / 3 - 0.5 : distance(it)) + it.length * 1e-12);
    return bar && x >= GUTTER && y >= AXIS ? { row, lane, bar } : undefined;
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

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => number} measure
 * @returns {T | undefined}
 */
export function least(items, measure) {
  let [best, smallest] = [items.at(0), Number.POSITIVE_INFINITY];
  for (const item of items) {
    const size = measure(item);
    if (size < smallest) [best, smallest] = [item, size];
  }
  return best;
}
