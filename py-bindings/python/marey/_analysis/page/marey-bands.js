// Draws the bars of each row, and the ribbons that join them.

import { font } from "marey/dom.js";
import { time } from "marey/format.js";
import { endOf, lanesOf, waitOf } from "marey/lanes.js";
import { GUTTER } from "marey/marey-layout.js";
import { colour, words } from "marey/theme.js";

/** @import { Layout, Strip } from "marey/marey-layout.js" */
/** @import { Span } from "marey/analysis.js" */
/** @import { Bar } from "marey/lanes.js" */
/** @import { Cell, HostBar } from "marey/types.js" */
/** @import { Tones } from "marey/theme.js" */

/** @typedef {{pen: CanvasRenderingContext2D, layout: Layout, tones: Tones}} Sheet */

const DARK_KINDS = new Set(["compute", "transfer", "unmatched", "stall", "launch"]);

/** Each ends the sentence "The GPU is". */
export const GAP_LABELS = {
  host: "idle: it waits for the host",
  queued: "idle: its next work is held in the queue",
  unknown: "idle",
};

/** @param {Bar} bar */
const wholeOf = (bar) => ({ start: bar.start, end: endOf(bar) });
/** @param {Cell} cell */
const pendingOf = (cell) => ({ start: cell.start, end: cell.start + (cell.pending ?? 0) });
/** @param {Cell} cell */
const transferOf = (cell) => ({ start: cell.start + (cell.pending ?? 0), end: endOf(cell) });

/** @param {Sheet} sheet */
export function drawRibbons(sheet) {
  const { pen, layout } = sheet;
  const { bands, rows, messages } = layout.step;
  const firsts = layout.ribbons();
  // Every second ribbon is darker, or their slant would not show.
  const stripes = new Map([...new Set(firsts)].map((first, at) => [first, at % 2]));
  const extents = rows.map((row) => {
    /** @type {Map<number, Span & {cell: Cell}>} */
    const found = new Map();
    for (const cell of row.cells) {
      const known = found.get(firsts[cell.band]);
      const end = cell.start + cell.length;
      if (known) known.end = Math.max(known.end, end);
      else found.set(firsts[cell.band], { start: cell.start, end, cell });
    }
    return found;
  });
  const carriers = new Set(messages.flat().map(([row, cell]) => rows[row].cells[cell].band));
  for (let row = 1; row < rows.length; row++) {
    const [above, below] = [layout.rows[row - 1], layout.rows[row]];
    // Ribbons would hide the stacks that lie under a row's lanes.
    if (row - 1 === layout.stackRow) continue;
    for (const [first, lower] of extents[row]) {
      const [upper, { kind }] = [extents[row - 1].get(first), bands[first]];
      if (!upper || carriers.has(first)) continue;
      if (kind === "transfer") {
        pen.globalAlpha = 0.16;
        join(sheet, "waiting", pendingOf(upper.cell), above.calls.bottom, pendingOf(lower.cell), below.calls.top);
        pen.globalAlpha = 0.3;
        const [from, to] = [transferOf(upper.cell), transferOf(lower.cell)];
        join(sheet, kindAfterWait(lower.cell), from, above.calls.bottom, to, below.calls.top);
      } else {
        const isWork = kind === "compute" || kind === "memory";
        pen.globalAlpha = isWork && stripes.get(first) ? 0.16 : 0.36;
        join(sheet, isWork ? "compute" : kind, upper, above.work.bottom, lower, below.work.top);
      }
    }
  }
  pen.globalAlpha = 0.6;
  for (const ends of messages) {
    const [[upper, from], [lower, to]] = ends[0][0] < ends[1][0] ? ends : [ends[1], ends[0]];
    const [a, b] = [transferOf(rows[upper].cells[from]), transferOf(rows[lower].cells[to])];
    join(sheet, "transfer", a, layout.rows[upper].calls.bottom, b, layout.rows[lower].calls.top, 1.5);
  }
  pen.globalAlpha = 1;
}

/**
 * @param {Sheet} sheet
 * @param {string} kind
 * @param {Span} upper
 * @param {number} top
 * @param {Span} lower
 * @param {number} bottom
 */
function join({ pen, layout }, kind, upper, top, lower, bottom, thinnest = 0) {
  const [a, c] = [layout.x(upper.start), layout.x(lower.start)];
  const [b, d] = [Math.max(layout.x(upper.end), a + thinnest), Math.max(layout.x(lower.end), c + thinnest)];
  if (Math.max(b, d) < GUTTER || Math.min(a, c) > layout.right || Math.max(b - a, d - c) < 1) return;
  pen.fillStyle = colour(kind);
  pen.beginPath();
  pen.moveTo(a, top);
  pen.lineTo(b, top);
  pen.lineTo(d, bottom);
  pen.lineTo(c, bottom);
  pen.fill();
}

/**
 * A communication that was not matched has no known wait, so any of it may be waiting.
 * @param {Cell} cell
 */
export const kindAfterWait = (cell) => (cell.pending === undefined ? "unmatched" : "transfer");

/**
 * @param {Sheet} sheet
 * @param {(name: string) => string} shorten
 */
export function drawBars(sheet, shorten) {
  const { pen, layout } = sheet;
  const { bands, rows, texts, tick_ns } = layout.step;
  pen.font = font(11);
  for (const [at, row] of rows.entries()) {
    const { host, work, calls } = layout.rows[at];
    const { work: operations, calls: communications } = lanesOf(layout.step, at);
    const kindOf = (/** @type {Cell} */ cell) => bands[cell.band].kind;
    const nameOf = (/** @type {Cell} */ cell) => shorten(texts[bands[cell.band].label]);
    const onWork = (/** @type {Cell} */ cell) => labels(kindOf(cell), nameOf(cell), cell.length * tick_ns);
    const onHost = (/** @type {HostBar} */ bar) => labels(bar.kind, "", bar.length * tick_ns);

    drawGaps(sheet, at);
    pen.globalAlpha = 0.3;
    const around = (/** @type {Cell} */ { start, length, envelope }) =>
      envelope && { start: start - envelope.before, end: start + length + envelope.after };
    fill(sheet, operations, { top: work.top - 2, bottom: work.bottom + 2 }, around, kindOf);
    fill(sheet, communications, calls, around, () => "waiting");
    pen.globalAlpha = 1;
    fill(sheet, row.host_bars, { top: host.top, bottom: host.bottom - 2 }, wholeOf, (bar) => bar.kind, onHost);
    fill(sheet, operations, work, wholeOf, kindOf, onWork);
    const below = { top: calls.top + 1, bottom: calls.bottom };
    const onWait = (/** @type {Cell} */ { wait = 0, last, origin, has_other_origins: isMixed }) => {
      const [waits, whom] = [`waits ${time(wait * tick_ns)}`, `for rank ${origin ?? last}`];
      const through = origin === undefined ? "" : `, through rank ${last}`;
      return isMixed ? [waits] : [`${waits} ${whom}${through}`, `${waits} ${whom}`, whom];
    };
    const waiting = (/** @type {Cell} */ cell) => wholeOf(waitOf(cell));
    fill(sheet, communications, below, pendingOf, () => "pending");
    fill(sheet, communications, below, transferOf, kindAfterWait, (cell) => [nameOf(cell)]);
    fill(sheet, communications, below, waiting, () => "waiting", onWait);

    for (const cell of operations.filter((it) => it.outlier)) {
      const x = layout.x(cell.start + cell.length / 2);
      pen.fillStyle = colour(kindOf(cell));
      if (cell.length * layout.scale < 2) pen.fillRect(x - 1, work.top, 2, work.bottom - work.top);
      pen.fillStyle = sheet.tones.ink;
      pen.fill(new Path2D(`M${x} ${work.top - 2}l-4 -6h8z`));
    }
  }
}

/**
 * Shades the work of other steps, and writes the reason into each wide gap.
 * @param {Sheet} sheet
 * @param {number} row
 */
function drawGaps(sheet, row) {
  const { pen, layout, tones } = sheet;
  const { gaps } = lanesOf(layout.step, row);
  const { top, bottom } = layout.rows[row].work;
  const ofOtherSteps = gaps.filter((gap) => gap.cause === "other_step");
  fill(sheet, ofOtherSteps, { top, bottom }, wholeOf, () => "other_step");
  pen.font = font(Math.min(11, bottom - top));
  pen.fillStyle = tones.quiet;
  for (const gap of gaps) {
    const left = Math.max(layout.x(gap.start), GUTTER);
    const room = Math.min(layout.x(endOf(gap)), layout.right) - left - 10;
    if (room < 60 || gap.cause === "other_step" || gap.cause === "unlisted") continue;
    const length = time(gap.length * layout.step.tick_ns);
    const choices = [`${length} ${GAP_LABELS[gap.cause]}`, `${length} idle`];
    pen.fillText(choices.find((text) => pen.measureText(text).width < room) ?? "", left + 5, (top + bottom) / 2);
  }
}

/**
 * @param {string} kind
 * @param {string} name
 * @param {number} ns
 */
function labels(kind, name, ns) {
  const what = name && ["compute", "memory", "host"].includes(kind) ? name : words(kind);
  return [`${what} ${time(ns)}`, what, what.replace(/^.*::/, "").split("-")[0]];
}

/**
 * Thin bars that touch are filled as one. Wide ones get the first of their labels that fits.
 * @template T
 * @param {Sheet} sheet
 * @param {T[]} bars
 * @param {Strip} strip
 * @param {(bar: T) => Span | undefined} spanOf
 * @param {(bar: T) => string} kindOf
 * @param {(bar: T) => string[]} [labelOf]
 */
function fill({ pen, layout }, bars, { top, bottom }, spanOf, kindOf, labelOf) {
  const run = { kind: "compute", left: 0, right: 0 };
  // Setting a colour costs more than filling a bar.
  let inkedKind = "";
  const flush = () => {
    if (run.right <= run.left) return;
    if (run.kind !== inkedKind) pen.fillStyle = colour(run.kind);
    inkedKind = run.kind;
    pen.fillRect(run.left, top, Math.max(run.right - run.left, 0.25), bottom - top);
    run.right = run.left = 0;
  };
  for (const bar of bars) {
    const span = spanOf(bar);
    if (!span) continue;
    const left = Math.max(layout.x(span.start), GUTTER);
    const right = Math.min(layout.x(span.end), layout.right);
    if (right <= left) continue;
    const kind = kindOf(bar);
    const isWide = labelOf !== undefined && right - left > 8;
    if (!isWide && kind === run.kind && left - run.right < 0.5) {
      run.left = Math.min(run.left, left);
      run.right = Math.max(run.right, right);
      continue;
    }
    flush();
    Object.assign(run, { kind, left, right: isWide ? right - 0.6 : right });
    if (isWide) flush();
    if (labelOf && right - left > 36 && bottom - top >= 9) {
      pen.fillStyle = DARK_KINDS.has(kind) ? "#fff" : "#000";
      inkedKind = "";
      pen.font = font(Math.min(12, bottom - top));
      const label = labelOf(bar).find((text) => pen.measureText(text).width < right - left - 6);
      pen.fillText(label ?? "", left + 3, (top + bottom) / 2 + 0.5);
    }
  }
  flush();
}
