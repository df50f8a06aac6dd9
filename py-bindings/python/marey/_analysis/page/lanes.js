// The bars of each row of a step, lane by lane. The data has some as tuples, to be small.

/** @import { Cell, GapCause, HostBar, Row, StackBar, Step } from "marey/types.js" */

/** @typedef {{start: number, length: number}} Bar */
/** @typedef {Bar & {depth: number, name: number}} Call */
/** @typedef {Bar & {cause: GapCause | "unlisted"}} Idle */
/** @typedef {{host: HostBar[], work: Cell[], calls: Cell[], gaps: Idle[], python: Call[], spans: Call[]}} Lanes */
/** @typedef {{[Lane in keyof Lanes]: {row: number, lane: Lane, bar: Lanes[Lane][number]}}[keyof Lanes]} Spot */

export const STACKS = /** @type {const} */ (["python", "spans"]);

/** @type {WeakMap<Row, Lanes>} */
const known = new WeakMap();

/**
 * @param {Step} step
 * @param {number} position
 */
export function lanesOf(step, position) {
  const row = step.rows[position];
  const isCall = (/** @type {Cell} */ cell) => step.bands[cell.band].kind === "transfer";
  const asCall = (/** @type {StackBar} */ [depth, name, start, length]) => ({ depth, name, start, length });
  const lanes = known.get(row) ?? {
    host: row.host_bars,
    work: row.cells.filter((cell) => !isCall(cell)),
    calls: row.cells.filter(isCall),
    gaps: row.gaps.map(([start, length, cause]) => ({ start, length, cause })),
    python: row.python.map(asCall),
    spans: row.spans.map(asCall),
  };
  known.set(row, lanes);
  return lanes;
}

/** @param {Bar} bar */
export const endOf = (bar) => bar.start + bar.length;

/**
 * @param {Bar} a
 * @param {Bar} b
 */
export const overlap = (a, b) => Math.max(0, Math.min(endOf(a), endOf(b)) - Math.max(a.start, b.start));

/**
 * The part of a collective that held its rank up.
 * @param {Cell} cell
 * @returns {Bar}
 */
export const waitOf = (cell) => ({ start: cell.start + (cell.wait_offset ?? 0), length: cell.wait ?? 0 });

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
