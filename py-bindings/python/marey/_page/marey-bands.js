// Draws the bars of each row, and the ribbons that join them.

import { font, writeFitting } from "marey/dom.js";
import { time } from "marey/format.js";
import { GUTTER } from "marey/marey-layout.js";
import { colour, words } from "marey/theme.js";

/** @import { Layout, Strip } from "marey/marey-layout.js" */
/** @import { Cell, Span } from "marey/types.js" */
/** @import { Tones } from "marey/theme.js" */

/** @typedef {{pen: CanvasRenderingContext2D, layout: Layout, tones: Tones}} Sheet */

const LIGHT_KINDS = new Set(["memory", "gc", "waiting", "untraced", "host", "data_loading"]);

/** @param {Cell} cell */
const waitOf = (cell) => ({ start: cell.start, end: cell.start + (cell.wait ?? 0) });
/** @param {Cell} cell */
const transferOf = (cell) => ({ start: cell.start + (cell.wait ?? 0), end: cell.start + cell.length });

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
      const [known, end] = [found.get(firsts[cell.band]), cell.start + cell.length];
      if (known) known.end = Math.max(known.end, end);
      else found.set(firsts[cell.band], { start: cell.start, end, cell });
    }
    return found;
  });
  const carriers = new Set(messages.flat().map(([row, cell]) => rows[row].cells[cell].band));
  for (let row = 1; row < rows.length; row++) {
    const [above, below] = [layout.rows[row - 1], layout.rows[row]];
    for (const [first, lower] of extents[row]) {
      const [upper, { kind }] = [extents[row - 1].get(first), bands[first]];
      if (!upper || carriers.has(first)) continue;
      if (kind === "transfer") {
        pen.globalAlpha = 0.16;
        join(sheet, "waiting", waitOf(upper.cell), above.calls.bottom, waitOf(lower.cell), below.calls.top);
        pen.globalAlpha = 0.3;
        join(sheet, kind, transferOf(upper.cell), above.calls.bottom, transferOf(lower.cell), below.calls.top);
      } else {
        const isWork = kind === "compute" || kind === "memory";
        pen.globalAlpha = isWork && stripes.get(first) ? 0.16 : 0.36;
        join(sheet, isWork ? "compute" : kind, upper, above.work.bottom, lower, below.work.top);
      }
    }
  }
  pen.globalAlpha = 0.45;
  for (const ends of messages) {
    const [[upper, from], [lower, to]] = ends[0][0] < ends[1][0] ? ends : [ends[1], ends[0]];
    const [a, b] = [transferOf(rows[upper].cells[from]), transferOf(rows[lower].cells[to])];
    join(sheet, "transfer", a, layout.rows[upper].calls.bottom, b, layout.rows[lower].calls.top, 1);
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
  if (Math.max(b, d) < GUTTER || Math.min(a, c) > layout.right || Math.max(b - a, d - c) < 0.3) return;
  pen.fillStyle = colour(kind);
  pen.beginPath();
  pen.moveTo(a, top);
  pen.lineTo(b, top);
  pen.lineTo(d, bottom);
  pen.lineTo(c, bottom);
  pen.fill();
}

/** @param {Sheet} sheet */
export function drawBars(sheet) {
  const { pen, layout } = sheet;
  const { bands, rows, texts, tick_ns } = layout.step;
  pen.font = font(11);
  for (const [at, row] of rows.entries()) {
    const { host, work, calls } = layout.rows[at];
    const kindOf = (/** @type {Cell} */ cell) => bands[cell.band].kind;
    const communications = row.cells.filter((cell) => kindOf(cell) === "transfer");
    const operations = row.cells.slice(0, row.cells.length - communications.length);
    const whole = (/** @type {{start: number, length: number}} */ it) => ({
      start: it.start,
      end: it.start + it.length,
    });
    const named = (/** @type {string} */ kind, /** @type {string} */ name, /** @type {number} */ length) =>
      `${kind === "compute" || kind === "memory" || (kind === "host" && name) ? name : words(kind)} ${time(length * tick_ns)}`;

    pen.globalAlpha = 0.3;
    const around = (/** @type {Cell} */ { start, length, envelope }) =>
      envelope && { start: start - envelope.before, end: start + length + envelope.after };
    fill(sheet, operations, { top: work.top - 2, bottom: work.bottom + 2 }, around, kindOf);
    fill(sheet, communications, calls, around, () => "waiting");
    pen.globalAlpha = 1;
    const onHost = { top: host.top, bottom: host.bottom - 2 };
    fill(
      sheet,
      row.host_bars,
      onHost,
      whole,
      (bar) => bar.kind,
      (it) => named(it.kind, texts[it.name], it.length),
    );
    fill(sheet, operations, work, whole, kindOf, (it) => named(kindOf(it), texts[bands[it.band].label], it.length));
    const below = { top: calls.top + 1, bottom: calls.bottom };
    const waits = (/** @type {Cell} */ it) => `waits ${time((it.wait ?? 0) * tick_ns)} for rank ${it.last}`;
    fill(sheet, communications, below, waitOf, () => "waiting", waits);
    fill(sheet, communications, below, transferOf, kindOf, (it) => texts[bands[it.band].label]);

    for (const cell of operations.filter((it) => it.outlier)) {
      const x = layout.x(cell.start + cell.length / 2);
      pen.fillStyle = colour(kindOf(cell));
      pen.fillRect(x - 1, work.top, 2, work.bottom - work.top);
      pen.fillStyle = sheet.tones.ink;
      pen.fill(new Path2D(`M${x} ${work.top + 2}l-3 -5h6z`));
    }
  }
}

/**
 * Thin bars that touch are filled as one. Wide ones get a label.
 * @template T
 * @param {Sheet} sheet
 * @param {T[]} bars
 * @param {Strip} strip
 * @param {(bar: T) => Span | undefined} spanOf
 * @param {(bar: T) => string} kindOf
 * @param {(bar: T) => string} [labelOf]
 */
function fill({ pen, layout }, bars, { top, bottom }, spanOf, kindOf, labelOf) {
  const run = { kind: "compute", left: 0, right: 0 };
  const flush = () => {
    pen.fillStyle = colour(run.kind);
    if (run.right > run.left) pen.fillRect(run.left, top, Math.max(run.right - run.left, 0.25), bottom - top);
    run.right = run.left = 0;
  };
  for (const bar of bars) {
    const span = spanOf(bar);
    if (!span) continue;
    const [left, right] = [Math.max(layout.x(span.start), GUTTER), Math.min(layout.x(span.end), layout.right)];
    if (right <= left) continue;
    const [kind, isWide] = [kindOf(bar), labelOf !== undefined && right - left > 8];
    if (!isWide && kind === run.kind && left - run.right < 0.25) {
      [run.left, run.right] = [Math.min(run.left, left), Math.max(run.right, right)];
      continue;
    }
    flush();
    Object.assign(run, { kind, left, right: isWide ? right - 0.6 : right });
    if (isWide) flush();
    if (labelOf && right - left > 56 && bottom - top >= 9) {
      pen.fillStyle = LIGHT_KINDS.has(kind) ? "#000" : "#fff";
      pen.font = font(Math.min(12, bottom - top));
      writeFitting(pen, labelOf(bar), left + 4, (top + bottom) / 2 + 0.5, right - left - 8);
    }
  }
  flush();
}
