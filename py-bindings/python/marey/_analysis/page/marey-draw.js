// Draws the Marey graph: its frame, its bands, and what lies on top of them.

import { blankCanvas, font, writeFitting } from "marey/dom.js";
import { time, timeTicks } from "marey/format.js";
import { endOf } from "marey/lanes.js";
import { drawBars, drawRibbons } from "marey/marey-bands.js";
import { AXIS, GUTTER } from "marey/marey-layout.js";
import { drawResources, drawStacks } from "marey/marey-stacks.js";
import { colour, tones } from "marey/theme.js";

/** @import { Sheet } from "marey/marey-bands.js" */
/** @import { Spot } from "marey/lanes.js" */
/** @import { Layout, Strip } from "marey/marey-layout.js" */
/** @import { Step } from "marey/types.js" */

/**
 * @typedef {object} Marks
 * @property {boolean} path
 * @property {Step["ghosts"][number] | undefined} ghost
 * @property {Spot[]} selected
 * @property {Spot | undefined} cursor
 * @property {[number, number] | undefined} brush
 * @property {(name: string) => string} shorten
 */

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Layout} layout
 * @param {Marks} marks
 */
export function drawMarey(canvas, layout, marks) {
  const sheet = { pen: blankCanvas(canvas, layout.height), layout, tones: tones() };
  const { pen } = sheet;
  drawRowLabels(sheet);
  drawAxis(sheet);
  pen.beginPath();
  pen.rect(GUTTER, 0, layout.right - GUTTER + 1, layout.height);
  pen.clip();
  drawRibbons(sheet);
  drawBars(sheet, marks.shorten);
  drawStacks(sheet);
  drawResources(sheet);
  if (marks.selected.length > 0) drawSelection(sheet, marks.selected);
  if (marks.path) drawPath(sheet);
  if (marks.ghost) drawGhost(sheet, marks.ghost);
  if (marks.cursor) outline(sheet, boxesOf(layout, [marks.cursor], 0));
  if (marks.brush) {
    pen.globalAlpha = 0.2;
    pen.fillStyle = sheet.tones.ink;
    pen.fillRect(marks.brush[0], 0, marks.brush[1] - marks.brush[0], layout.height);
  }
}

/** @param {Sheet} sheet */
function drawRowLabels({ pen, layout, tones }) {
  const { rows, tick_ns, end } = layout.step;
  const hasHosts = new Set(rows.map((row) => row.host)).size > 1;
  for (const [at, row] of rows.entries()) {
    const { top, bottom, host, work, calls, python, spans, memory, flops } = layout.rows[at];
    const middle = (top + calls.bottom) / 2;
    if (row.late) {
      pen.fillStyle = colour("blame");
      pen.fillRect(0, top - 4, 4, bottom - top + 8);
      pen.globalAlpha = 0.12;
      pen.fillRect(0, top - 4, layout.right, bottom - top + 8);
      pen.globalAlpha = 1;
    }
    const upTo = row.ranks.length > 1 ? "up to " : "";
    const waits = row.wait_ns > (end * tick_ns) / 100 ? `waits ${upTo}${time(row.wait_ns)}` : "";
    const place = row.stage !== null ? `stage ${row.stage}` : hasHosts ? row.host?.slice(0, 12) : "";
    const note = [place, row.late ? "late" : waits].filter(Boolean).join(" · ");
    const hasRoom = calls.bottom - top >= 30 && host.bottom > host.top;
    const room = GUTTER - (hasRoom ? 50 : 14);
    pen.fillStyle = tones.ink;
    pen.font = font(13, row.late ? 700 : 400);
    writeFitting(pen, row.label, 10, note ? middle - 6 : middle, room);
    pen.fillStyle = row.late ? tones.ink : tones.quiet;
    pen.font = font(11);
    writeFitting(pen, note, 10, middle + 7, room);
    pen.fillStyle = tones.quiet;
    pen.font = font(10);
    const lanes = hasRoom ? { host, GPU: work, comm: calls } : {};
    const below = {
      "Python's stack": python,
      "modules and operators": spans,
      "memory in use": memory,
      "FLOP/s": flops,
    };
    for (const [name, strip] of Object.entries({ ...lanes, ...below })) {
      const y = name in lanes ? centre(strip) : strip.top + 7;
      if (strip.bottom > strip.top) pen.fillText(name, GUTTER - 4 - pen.measureText(name).width, y);
    }
  }
}

/** @param {Sheet} sheet */
function drawAxis({ pen, layout, tones }) {
  const { view, step } = layout;
  const [from, to, apart] = [view.start, view.end, 110 / layout.scale].map((ticks) => ticks * step.tick_ns);
  pen.font = font(11);
  for (const { ns, label } of timeTicks(from, to, apart, step.duration_ns)) {
    const x = layout.x(ns / step.tick_ns);
    pen.fillStyle = tones.line;
    pen.fillRect(Math.round(x), AXIS - 14, 1, layout.height);
    pen.fillStyle = tones.quiet;
    if (x + pen.measureText(label).width < layout.right) pen.fillText(label, x + 4, AXIS - 7);
  }
}

/** @param {Sheet} sheet */
function drawPath({ pen, layout, tones }) {
  const line = new Path2D();
  let left = layout.x(0);
  for (const { row, lane, end } of layout.step.path.legs) {
    const right = layout.x(end);
    const strip = layout.rows[row][lane];
    // Along an edge, so that it hides no label.
    const y = lane === "calls" ? strip.bottom + 1 : strip.top - 1;
    if (right >= GUTTER && left <= layout.right) {
      line.lineTo(Math.max(left, 0), y);
      line.lineTo(Math.min(right, layout.right + 9), y);
    }
    left = right;
  }
  pen.lineJoin = "bevel";
  pen.lineWidth = 2;
  pen.strokeStyle = tones.ink;
  pen.stroke(line);
}

/**
 * @param {Sheet} sheet
 * @param {NonNullable<Marks["ghost"]>} ghost
 */
function drawGhost({ pen, layout, tones }, ghost) {
  pen.strokeStyle = pen.fillStyle = tones.ink;
  pen.lineWidth = 1;
  pen.setLineDash([3, 2]);
  for (const [row, calls] of ghost.calls.entries()) {
    const { top, bottom } = layout.rows[row].calls;
    for (const [start, end] of calls) {
      const [left, right] = [Math.max(layout.x(start), 0), Math.min(layout.x(end), layout.right + 9)];
      if (right > left) pen.strokeRect(left, top + 0.5, right - left, bottom - top);
    }
  }
  const [x, label] = [layout.x(ghost.end), `fixed, the step ends at ${time(ghost.end * layout.step.tick_ns)}`];
  pen.lineWidth = 2;
  pen.setLineDash([6, 4]);
  pen.stroke(new Path2D(`M${x} 4V${layout.height}`));
  pen.setLineDash([]);
  pen.font = font(12, 600);
  const width = pen.measureText(label).width;
  if (x < GUTTER || x > layout.right) return;
  pen.fillText(label, x + width + 6 > layout.right ? x - width - 6 : x + 6, 11);
}

/** @typedef {Strip & {left: number, right: number}} Box */

/**
 * Veils all but what is selected, and outlines each run of that.
 * @param {Sheet} sheet
 * @param {Spot[]} spots
 */
function drawSelection(sheet, spots) {
  const { pen, layout, tones } = sheet;
  const veil = new Path2D();
  veil.rect(0, AXIS, layout.right + 1, layout.height);
  for (const { left, right, top, bottom } of boxesOf(layout, spots, 0.5))
    veil.rect(left, top, right - left, bottom - top);
  pen.globalAlpha = 0.5;
  pen.fillStyle = tones.paper;
  pen.fill(veil, "evenodd");
  pen.globalAlpha = 1;
  const bars = new Set(spots.map((spot) => spot.bar));
  const rows = layout.step.rows.map((row) => ({ ...row, cells: row.cells.filter((cell) => bars.has(cell)) }));
  drawRibbons({ ...sheet, layout: layout.showing({ ...layout.step, rows, messages: [] }) });
  outline(sheet, boxesOf(layout, spots, 6));
}

/**
 * The boxes of the spots in view. Those of one strip are joined where they are less than `apart`.
 * @param {Layout} layout
 * @param {Spot[]} spots
 * @param {number} apart
 */
function boxesOf(layout, spots, apart) {
  /** @type {Box[]} */
  const boxes = [];
  for (const spot of spots) {
    const left = Math.max(layout.x(spot.bar.start), 0);
    const right = Math.min(layout.x(endOf(spot.bar)), layout.right + 9);
    const { host, work } = layout.rows[spot.row];
    const own = layout.stripOf(spot);
    // A call whose stack is not drawn, or a host with no lane, is shown on the row's first lane.
    const strip = own && own.bottom > own.top ? own : host.bottom > host.top ? host : work;
    if (right >= left) boxes.push({ ...strip, left, right: Math.max(right, left + 0.5) });
  }
  /** @type {Box[]} */
  const joined = [];
  for (const box of boxes.sort((a, b) => a.top - b.top || a.left - b.left)) {
    const last = joined.at(-1);
    if (last?.top === box.top && box.left - last.right < apart) last.right = Math.max(last.right, box.right);
    else joined.push(box);
  }
  return joined;
}

/**
 * @param {Sheet} sheet
 * @param {Box[]} boxes
 */
function outline({ pen, tones }, boxes) {
  pen.strokeStyle = tones.ink;
  pen.lineWidth = 1.2;
  for (const { left, right, top, bottom } of boxes) pen.strokeRect(left - 1, top - 0.5, right - left + 2, bottom - top);
}

/** @param {Strip} strip */
const centre = (strip) => (strip.top + strip.bottom) / 2;
