// Lays out and draws the execution flow. Each open node has its children in a chain below it.

import { blankCanvas, font, writeFitting } from "marey/dom.js";
import { count, time } from "marey/format.js";
import { colour, tones } from "marey/theme.js";

/** @import { FlowNode, Step } from "marey/types.js" */

/** @typedef {{node: FlowNode, lane: number, depth: number, x: number, y: number, width: number}} Box */
/** @typedef {{boxes: Box[], parent: Box | undefined, top: number, bottom: number}} Chain */
/** @typedef {{chains: Chain[], laneTops: number[], height: number}} FlowLayout */

export const BOX_HEIGHT = 38;
const [LEFT, ARROW, BETWEEN_LINES, BETWEEN_CHAINS] = [84, 16, 10, 22];

/** @param {FlowNode} node */
export const title = (node) => (node.repeats ? `×${node.repeats} ${node.label}` : node.label);

/**
 * Lateness that began before a collective shows in both figures, so they do not add up.
 * @param {FlowNode} node
 */
export const delayOf = (node) => Math.max(node.excess, node.kept, 0);

/**
 * A GPU and its host work side by side.
 * @param {FlowNode} node
 */
export const weightOf = (node) => Math.max(node.time, node.host);

/**
 * A node's second line.
 * @param {FlowNode} node
 * @param {number} tick in nanoseconds
 */
function figures(node, tick) {
  const parts = [];
  if (node.time > 0 || node.host === 0) parts.push(time(node.time * tick));
  if (node.host > node.time / 10) parts.push(`host ${time(node.host * tick)}`);
  if (node.children && node.calls > 0) parts.push(count(node.calls, "collective"));
  return parts.join(" · ");
}

/**
 * @param {Step} step
 * @param {FlowNode[][]} open for each lane, the open node at each depth
 * @param {number} width
 * @returns {FlowLayout}
 */
export function layOutFlow(step, open, width) {
  const /** @type {Chain[]} */ chains = [];
  let y = 10;
  const laneTops = step.flow.map(({ nodes }, lane) => {
    const top = y;
    for (const [depth, level] of [nodes, ...open[lane].map((node) => node.children ?? [])].entries()) {
      const parent = depth > 0 ? chains.at(-1)?.boxes.find((box) => box.node === open[lane][depth - 1]) : undefined;
      const widths = level.map((node) => {
        const letters = Math.max(
          (node.children ? 7.6 : 6.6) * title(node).length,
          6 * figures(node, step.tick_ns).length,
        );
        return Math.min(260, Math.max(76, 30 + letters));
      });
      const whole = widths.reduce((sum, own) => sum + own + ARROW, 0);
      const under = parent ? parent.x + parent.width / 2 - whole / 2 : 0;
      const chain = { boxes: /** @type {Box[]} */ ([]), parent, top: y, bottom: y };
      let x = Math.max(LEFT, Math.min(under, width - whole));
      for (const [at, node] of level.entries()) {
        if (x + widths[at] > width - 8 && at > 0) [x, y] = [LEFT + ARROW, y + BOX_HEIGHT + BETWEEN_LINES];
        chain.boxes.push({ node, lane, depth, x, y, width: widths[at] });
        x += widths[at] + ARROW;
      }
      chain.bottom = y + BOX_HEIGHT;
      chains.push(chain);
      y = chain.bottom + BETWEEN_CHAINS;
    }
    return top;
  });
  return { chains, laneTops, height: y };
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Step} step
 * @param {FlowLayout} layout
 * @param {{byDelay: boolean, selected: FlowNode | undefined, isMarked: (node: FlowNode) => boolean}} style
 */
export function drawFlow(canvas, step, { chains, laneTops, height }, { byDelay, selected, isMarked }) {
  const [pen, tone] = [blankCanvas(canvas, height), tones()];
  for (const [lane, { stage, rank }] of step.flow.entries()) {
    pen.fillStyle = tone.line;
    if (lane > 0) pen.fillRect(0, laneTops[lane] - BETWEEN_CHAINS / 2, canvas.clientWidth, 1);
    pen.fillStyle = tone.ink;
    pen.font = font(13, 600);
    pen.fillText(stage === null ? `rank ${rank}` : `stage ${stage}`, 0, laneTops[lane] + 11);
    pen.font = font(11);
    const isOneOfMany = step.rows.length > 1 || step.rows[0].ranks.length > 1;
    pen.fillText(stage !== null ? `rank ${rank}` : isOneOfMany ? "most blamed" : "", 0, laneTops[lane] + 27);
  }
  for (const { boxes, parent, top, bottom } of chains.filter((chain) => chain.boxes.length > 0)) {
    const [left, right] = [boxes[0].x - 5, Math.max(...boxes.map((box) => box.x + box.width)) + 5];
    if (!parent) continue;
    pen.fillStyle = tone.line;
    pen.globalAlpha = 0.55;
    const above = parent.y + BOX_HEIGHT;
    pen.fill(new Path2D(`M${parent.x} ${above}h${parent.width}L${right} ${top - 5}V${bottom + 5}H${left}V${top - 5}z`));
    pen.globalAlpha = 1;
  }
  for (const { boxes } of chains) {
    const measure = byDelay ? delayOf : weightOf;
    // Noise must not look like a fault just because nothing is larger.
    const largest = Math.max(byDelay ? step.end / 10 : 1, ...boxes.map((box) => measure(box.node)));
    for (const [at, { node, x, y, width }] of boxes.entries()) {
      const middle = y + BOX_HEIGHT / 2;
      pen.fillStyle = pen.strokeStyle = tone.quiet;
      if (at > 0) pen.fill(new Path2D(`M${x - ARROW} ${middle - 0.5}h${ARROW - 6}v-3l6 3.5l-6 3.5v-3h${6 - ARROW}z`));
      const shape = new Path2D();
      shape.roundRect(x, y, width, BOX_HEIGHT, node.kind === "transfer" ? BOX_HEIGHT / 2 : 4);
      pen.lineWidth = 1;
      if (node.repeats) pen.stroke(new Path2D(`M${x + 3} ${y - 2.5}h${width - 0.5}v${BOX_HEIGHT - 1}`));
      pen.fillStyle = tone.paper;
      pen.fill(shape);
      pen.fillStyle = colour(byDelay ? "blame" : (node.kind ?? "compute"));
      pen.globalAlpha = 0.06 + (0.5 * measure(node)) / largest;
      pen.fill(shape);
      pen.globalAlpha = 1;
      pen.lineWidth = node === selected ? 3 : node.kind === "transfer" ? 2 : 1;
      pen.strokeStyle = node === selected ? tone.ink : node.kind ? colour(node.kind) : tone.quiet;
      pen.stroke(shape);

      pen.fillStyle = tone.ink;
      pen.font = font(12, node.children ? 600 : 400);
      writeFitting(pen, title(node), x + 10, y + 12, width - 16);
      pen.font = font(11);
      const figure = byDelay ? time(delayOf(node) * step.tick_ns) : figures(node, step.tick_ns);
      writeFitting(pen, `${node.children ? "▸ " : ""}${figure}`, x + 10, y + 27, width - 14);
      if (isMarked(node)) pen.fill(new Path2D(`M${x + width - 9} ${y + 1}a4 4 0 1 0 8 0a4 4 0 1 0 -8 0`));
    }
  }
}
