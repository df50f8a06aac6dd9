// Draws what lies under a row's lanes: its host's stacks, its memory and its FLOP/s.

import { font, writeFitting } from "marey/dom.js";
import { quantity, time } from "marey/format.js";
import { endOf } from "marey/lanes.js";
import { GUTTER } from "marey/marey-layout.js";
import { withoutFile } from "marey/names.js";
import { colour } from "marey/theme.js";

/** @import { Sheet } from "marey/marey-bands.js" */
/** @import { Call } from "marey/lanes.js" */
/** @import { Layout, Strip } from "marey/marey-layout.js" */

/** A narrower bar has no room for a label. */
const LABEL_WIDTH = 30;

/** @param {Sheet} sheet */
export function drawStacks({ pen, layout, tones }) {
  const { step, stackRow } = layout;
  pen.font = font(11);
  for (const line of stackRow < 0 ? [] : layout.linesOf(stackRow)) {
    const { lane } = line[0];
    const strip = layout.stripOf(line[0]);
    if ((lane !== "python" && lane !== "spans") || !strip) continue;
    const nameOf = (/** @type {number} */ text) =>
      lane === "python" ? withoutFile(step.texts[text]) : step.texts[text];
    for (const { left, right, calls } of runsOf(layout, /** @type {Call[]} */ (line.map(({ bar }) => bar)))) {
      pen.fillStyle = tones[lane];
      for (const call of calls) {
        const [from, to] = [Math.max(layout.x(call.start), left), Math.min(layout.x(endOf(call)), right)];
        pen.fillRect(from, strip.top, to - from - (to - from > 3 ? 1 : 0), strip.bottom - strip.top - 1);
      }
      if (right - left < LABEL_WIDTH) continue;
      const [{ name, length }] = calls;
      const labels =
        calls.length > 1 ? runInWords(calls, nameOf) : [`${nameOf(name)} ${time(length * step.tick_ns)}`, nameOf(name)];
      const room = right - left - 6;
      pen.fillStyle = tones.ink;
      writeFitting(pen, pen.measureText(labels[0]).width < room ? labels[0] : labels[1], left + 3, strip.top + 7, room);
    }
  }
}

/**
 * The calls in view. One that is wide enough for a label stands alone, and thin neighbours share one.
 * @param {Layout} layout
 * @param {Call[]} calls of one depth
 */
function runsOf(layout, calls) {
  /** @type {{left: number, right: number, isThin: boolean, calls: Call[]}[]} */
  const runs = [];
  for (const call of calls) {
    const [left, right] = [Math.max(layout.x(call.start), GUTTER), Math.min(layout.x(endOf(call)), layout.right)];
    if (right <= left) continue;
    const isThin = right - left < LABEL_WIDTH;
    const last = runs.at(-1);
    if (isThin && last?.isThin && left - last.right < 3) {
      last.calls.push(call);
      last.right = right;
    } else runs.push({ left, right, isThin, calls: [call] });
  }
  return runs;
}

/**
 * A longer label and a shorter one, with the names that take most of the time.
 * @param {Call[]} calls
 * @param {(text: number) => string} nameOf
 */
function runInWords(calls, nameOf) {
  /** @type {Map<number, number>} */
  const totals = new Map();
  for (const { name, length } of calls) totals.set(name, (totals.get(name) ?? 0) + length);
  const names = [...totals].sort(([, a], [, b]) => b - a).map(([name]) => nameOf(name));
  const list = names.slice(0, 3).join(", ") + (names.length > 3 ? ", …" : "");
  return [`many calls: ${list}`, `[${list}]`];
}

/**
 * Each has one scale for all rows, from zero.
 * @param {Sheet} sheet
 */
export function drawResources(sheet) {
  const { pen, layout } = sheet;
  const { rows } = layout.step;
  const mostBytes = peak(rows.flatMap((row) => row.memory.map((level) => level[1])));
  const mostFlops = peak(rows.flatMap((row) => row.flops.map((rate) => rate[2])));
  for (const [at, { memory, flops }] of rows.entries()) {
    const place = layout.rows[at];
    if (place.memory.bottom > place.memory.top) {
      const levels = new Path2D();
      for (const [index, [start, bytes]] of memory.entries()) {
        const y = heightIn(place.memory, bytes / mostBytes);
        levels.lineTo(layout.x(start), y);
        levels.lineTo(index + 1 < memory.length ? layout.x(memory[index + 1][0]) : layout.right, y);
      }
      pen.lineWidth = 1.5;
      pen.strokeStyle = colour("memory");
      pen.stroke(levels);
      writeScale(sheet, place.memory, quantity(peak(memory.map((level) => level[1])), "B"));
    }
    if (place.flops.bottom > place.flops.top) {
      pen.fillStyle = colour("compute");
      for (const [start, end, rate] of flops) {
        const y = heightIn(place.flops, rate / mostFlops);
        pen.fillRect(layout.x(start), y, Math.max((end - start) * layout.scale, 0.3), place.flops.bottom - y);
      }
      writeScale(sheet, place.flops, quantity(peak(flops.map((rate) => rate[2])), "FLOP/s"));
    }
  }
}

/** @param {number[]} values */
const peak = (values) => values.reduce((a, b) => Math.max(a, b), 0);

/**
 * @param {Strip} strip
 * @param {number} share
 */
const heightIn = ({ top, bottom }, share) => bottom - 1 - (share || 0) * (bottom - top - 14);

/**
 * @param {Sheet} sheet
 * @param {Strip} strip
 * @param {string} most
 */
function writeScale({ pen, tones }, { top }, most) {
  pen.font = font(10);
  pen.fillStyle = tones.quiet;
  pen.fillText(`up to ${most}`, GUTTER + 4, top + 7);
}
