// Draws the Marey graph: its frame, its bands, and what lies on top of them.

import { blankCanvas, font, writeFitting } from "marey/dom.js";
import { moment, quantity, time } from "marey/format.js";
import { drawBars, drawRibbons } from "marey/marey-bands.js";
import { AXIS, GUTTER } from "marey/marey-layout.js";
import { colour, tones } from "marey/theme.js";

/** @import { Sheet } from "marey/marey-bands.js" */
/** @import { Layout, Spot, Strip } from "marey/marey-layout.js" */
/** @import { Step } from "marey/types.js" */

/**
 * @typedef {object} Marks
 * @property {boolean} path
 * @property {Step["ghosts"][number] | undefined} ghost
 * @property {((band: number) => boolean) | undefined} isSelected
 * @property {Spot | undefined} cursor
 * @property {[number, number] | undefined} brush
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
  drawBars(sheet);
  drawResources(sheet);
  if (marks.isSelected) drawSelection(sheet, marks.isSelected);
  if (marks.path) drawPath(sheet);
  if (marks.ghost) drawGhost(sheet, marks.ghost);
  if (marks.cursor) {
    const { row, lane, bar } = marks.cursor;
    outline(sheet, bar.start, bar.start + bar.length, layout.rows[row][lane]);
  }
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
    const { top, bottom, host, work, calls } = layout.rows[at];
    const middle = (top + calls.bottom) / 2;
    if (row.late) {
      pen.fillStyle = colour("blame");
      pen.fillRect(0, top - 4, 4, bottom - top + 8);
      pen.globalAlpha = 0.12;
      pen.fillRect(0, top - 4, layout.right, bottom - top + 8);
      pen.globalAlpha = 1;
    }
    const waits = row.wait_ns > (end * tick_ns) / 100 ? `waits ${time(row.wait_ns)}` : "";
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
    if (!hasRoom) continue;
    pen.fillStyle = tones.quiet;
    pen.font = font(10);
    for (const [name, strip] of Object.entries({ host, GPU: work, comm: calls })) {
      if (strip.bottom > strip.top) pen.fillText(name, GUTTER - 4 - pen.measureText(name).width, centre(strip));
    }
  }
}

/** @param {Sheet} sheet */
function drawAxis({ pen, layout, tones }) {
  const { view, step } = layout;
  const wanted = (110 / layout.scale) * step.tick_ns;
  const power = 10 ** Math.floor(Math.log10(wanted));
  const apart = power * ([1, 2, 5].find((factor) => power * factor >= wanted) ?? 10);
  pen.font = font(11);
  for (let at = Math.ceil((view.start * step.tick_ns) / apart); at * apart <= view.end * step.tick_ns; at++) {
    const [x, label] = [layout.x((at * apart) / step.tick_ns), moment(at * apart, apart)];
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
  pen.fillText(label, x + width + 6 > layout.right ? x - width - 6 : x + 6, 11);
}

/**
 * Both have one scale for all rows, from zero.
 * @param {Sheet} sheet
 */
function drawResources({ pen, layout, tones }) {
  const { rows } = layout.step;
  if (layout.rows.every(({ resources }) => resources.top === resources.bottom)) return;
  const peak = (/** @type {number[]} */ values) => values.reduce((a, b) => Math.max(a, b), 0);
  const mostBytes = peak(rows.flatMap((row) => row.memory.map((level) => level[1])));
  const mostFlops = peak(rows.flatMap((row) => row.flops.map((rate) => rate[2])));
  for (const [at, { memory, flops }] of rows.entries()) {
    const { top, bottom } = layout.rows[at].resources;
    if (top === bottom) continue;
    const y = (/** @type {number} */ share) => bottom - 1 - (share || 0) * (bottom - top - 14);
    const [levels, rates] = [new Path2D(), new Path2D()];
    for (const [index, [start, bytes]] of memory.entries()) {
      levels.lineTo(index === 0 ? GUTTER : layout.x(start), y(bytes / mostBytes));
      levels.lineTo(index + 1 < memory.length ? layout.x(memory[index + 1][0]) : layout.right, y(bytes / mostBytes));
    }
    for (const [start, end, rate] of flops) {
      rates.lineTo(layout.x(start), y(0));
      rates.lineTo(layout.x(start), y(rate / mostFlops));
      rates.lineTo(layout.x(end), y(rate / mostFlops));
      rates.lineTo(layout.x(end), y(0));
    }
    pen.lineWidth = 1;
    pen.strokeStyle = colour("compute");
    pen.stroke(rates);
    pen.lineWidth = 2;
    pen.strokeStyle = colour("memory");
    pen.stroke(levels);
    const scales = [
      memory.length > 0 && `memory, up to ${quantity(peak(memory.map((level) => level[1])), "B")}`,
      flops.length > 0 && `up to ${quantity(peak(flops.map((rate) => rate[2])), "FLOP/s")}`,
    ];
    pen.font = font(10);
    pen.fillStyle = tones.quiet;
    pen.fillText(scales.filter(Boolean).join(" · "), GUTTER + 4, top + 7);
  }
}

/**
 * Veils each row but for the stretches that hold what is selected.
 * @param {Sheet} sheet
 * @param {(band: number) => boolean} isSelected
 */
function drawSelection(sheet, isSelected) {
  const { pen, layout, tones } = sheet;
  pen.globalAlpha = 0.6;
  pen.fillStyle = tones.paper;
  pen.fillRect(0, AXIS, layout.right + 1, layout.height);
  pen.globalAlpha = 1;
  const rows = layout.step.rows.map((row) => ({
    ...row,
    host_bars: [],
    cells: row.cells.filter((cell) => isSelected(cell.band)),
  }));
  const only = { ...sheet, layout: layout.showing({ ...layout.step, rows, messages: [] }) };
  drawRibbons(only);
  drawBars(only);
  for (const [at, { cells }] of rows.entries()) {
    const lanes = cells.map(
      (cell) => layout.rows[at][layout.step.bands[cell.band].kind === "transfer" ? "calls" : "work"],
    );
    if (lanes.length === 0) continue;
    const start = cells.reduce((first, cell) => Math.min(first, cell.start), cells[0].start);
    const end = cells.reduce((last, cell) => Math.max(last, cell.start + cell.length), start);
    outline(sheet, start, end, { top: lanes[0].top, bottom: lanes[lanes.length - 1].bottom });
  }
}

/**
 * @param {Sheet} sheet
 * @param {number} start
 * @param {number} end
 * @param {Strip} strip
 */
function outline({ pen, layout, tones }, start, end, { top, bottom }) {
  pen.strokeStyle = tones.ink;
  pen.lineWidth = 1.5;
  pen.strokeRect(layout.x(start) - 1.5, top - 1.5, (end - start) * layout.scale + 3, bottom - top + 3);
}

/** @param {Strip} strip */
const centre = (strip) => (strip.top + strip.bottom) / 2;
