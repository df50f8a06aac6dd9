// The execution flow's state. A clear button lies over each node, which gives it focus, keys and a name.

import { bind, change, watch } from "marey/address.js";
import { button, find, hoverText, keepingFocus, legendEntry } from "marey/dom.js";
import { BOX_HEIGHT, delayOf, drawFlow, layOutFlow, title, weightOf } from "marey/flow-draw.js";
import { count, percent, time } from "marey/format.js";
import { nodeId } from "marey/identities.js";
import { least, overlap } from "marey/lanes.js";
import { colour } from "marey/theme.js";

/** @import { Box } from "marey/flow-draw.js" */
/** @import { Selection } from "marey/selection.js" */
/** @import { FlowNode, Step } from "marey/types.js" */

export class FlowView {
  #canvas = find("flow-canvas", HTMLCanvasElement);
  #colour = find("flow-colour", HTMLSelectElement);
  /** @type {FlowNode[][]} For each lane, the open node at each depth. */
  #open = [];
  /** @type {FlowNode | undefined} */
  #selected;
  /** @type {boolean[]} For each leaf, whether it has a part in a selection that is no node. */
  #marked = [];
  /** @type {Step | undefined} */
  #step;

  constructor() {
    bind(this.#colour, "colour");
    watch(["colour"], () => this.draw());
  }

  /**
   * Opens the way to the selected node, and the node itself.
   * @param {Step} step
   * @param {Selection | undefined} selection
   */
  show(step, selection) {
    if (step !== this.#step)
      this.#open = step.flow.map(({ nodes }) => (step.flow.length > 2 ? [] : towardsRepeats(nodes)));
    this.#step = step;
    this.#selected = selection?.inFlow?.way.at(-1);
    this.#marked = selection && !selection.inFlow ? markedLeaves(step, selection) : [];
    if (selection?.inFlow) {
      const { lane, way } = selection.inFlow;
      const parents = way.filter((node) => node.children);
      if (parents.some((node, depth) => this.#open[lane][depth] !== node)) this.#open[lane] = parents;
    }
    this.draw();
  }

  draw() {
    const step = this.#step;
    if (!step) return;
    const layout = layOutFlow(step, this.#open, this.#canvas.clientWidth);
    const byDelay = this.#colour.value === "delay";
    const isMarked = (/** @type {FlowNode} */ { leaves }) =>
      this.#marked.slice(leaves.start, leaves.end).includes(true);
    drawFlow(this.#canvas, step, layout, { byDelay, selected: this.#selected, isMarked });
    const holder = find("flow-nodes", HTMLElement);
    const buttons = layout.chains.flatMap((chain) => chain.boxes).map((box) => this.#button(step, box));
    keepingFocus(holder, () => holder.replaceChildren(...buttons));
    const tint = colour(byDelay ? "blame" : "compute");
    const meaning = byDelay ? "time beyond its peers, or that they waited for it" : "time, against its neighbours";
    find("flow-legend", HTMLElement).replaceChildren(
      legendEntry(`linear-gradient(90deg, ${tint}10, ${tint}90)`, meaning),
      "Rounded nodes are collectives. A click selects and opens a node, and a second one closes it.",
      this.#marked.includes(true) ? " A dot marks those that hold some of the selection." : "",
    );
  }

  /**
   * @param {Step} step
   * @param {Box} box
   */
  #button(step, { node, lane, depth, x, y, width }) {
    const made = button("", () => {
      made.focus({ preventScroll: true });
      const closes = node === this.#selected;
      if (closes && node.children) this.#open[lane] = this.#open[lane].slice(0, depth);
      change({ select: closes ? null : `node-${nodeId(step, lane, node)}` });
    });
    Object.assign(made.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${BOX_HEIGHT}px` });
    made.dataset.key = `${depth} ${node.leaves.start}`;
    made.ariaLabel = title(node);
    made.ariaCurrent = String(node === this.#selected);
    if (node.children) made.ariaExpanded = String(this.#open[lane][depth] === node);
    hoverText(made, () => nodeInWords(step, node));
    return made;
  }
}

/**
 * @param {Step} step
 * @param {FlowNode} node
 */
function nodeInWords(step, node) {
  const long = (/** @type {number} */ ticks) => time(ticks * step.tick_ns);
  const part = (/** @type {number} */ ticks) => `${long(ticks)}, ${percent(ticks / step.end)} of the step`;
  const lines = [title(node)];
  if (node.time > 0 || node.host === 0) lines.push(`${node.host > 0 ? "on the GPU: " : ""}${part(node.time)}`);
  if (node.host > 0) lines.push(`on the host: ${part(node.host)}`);
  if (node.excess > 0) lines.push(`${long(node.excess)} longer than in the median row`);
  if (node.children && node.calls > 0) lines.push(`${count(node.calls, "collective")}, whose waiting is left out`);
  if (delayOf(node) > 0 && node.kept > 0) lines.push(`the average other rank waited ${long(node.kept)} for this one`);
  return lines;
}

/**
 * @param {Step} step
 * @param {Selection} selection
 */
function markedLeaves(step, { spots }) {
  const bands = new Set(spots.map(({ bar }) => ("band" in bar ? bar.band : -1)));
  const onHost = spots.filter(({ bar }) => !("band" in bar));
  return step.leaves.map((leaf) => {
    if (typeof leaf === "number") return bands.has(leaf);
    return onHost.some(({ row, bar }) => step.rows[row].ranks[0] === leaf.rank && overlap(bar, leaf) > bar.length / 2);
  });
}

/**
 * Opens the first large node at each depth, until the model's repeated block is in sight.
 * @param {FlowNode[]} nodes
 * @returns {FlowNode[]}
 */
function towardsRepeats(nodes, depth = 0) {
  const parents = nodes.filter((node) => node.children);
  const largest = least(parents, (node) => -weightOf(node));
  const node = largest && parents.find((it) => weightOf(it) >= weightOf(largest) / 3);
  return node?.children && !node.repeats && depth < 4 ? [node, ...towardsRepeats(node.children, depth + 1)] : [];
}
