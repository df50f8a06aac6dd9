// The execution flow's state. A clear button lies over each node, which gives it focus, keys and a name.

import { button, find, legendEntry, showTooltip } from "marey/dom.js";
import { BOX_HEIGHT, blameOf, drawFlow, layOutFlow, title } from "marey/flow-draw.js";
import { count, percent, time } from "marey/format.js";
import { least } from "marey/marey-layout.js";
import { colour } from "marey/theme.js";

/** @import { Box } from "marey/flow-draw.js" */
/** @import { FlowNode, Step } from "marey/types.js" */

export class FlowView {
  #canvas = find("flow-canvas", HTMLCanvasElement);
  #colour = find("flow-colour", HTMLSelectElement);
  /** @type {FlowNode[][]} For each lane, the open node at each depth. */
  #open = [];
  /** @type {FlowNode | undefined} */
  #selected;
  #step;

  /**
   * @param {Step} step
   * @param {(node: FlowNode | undefined) => void} onSelect
   */
  constructor(step, onSelect) {
    this.onSelect = onSelect;
    this.#step = step;
    this.#colour.addEventListener("change", () => this.draw());
    this.show(step);
  }

  /** @param {Step} step */
  show(step) {
    [this.#step, this.#selected] = [step, undefined];
    this.#open = step.flow.map(({ nodes }) => (step.flow.length > 2 ? [] : towardsRepeats(nodes)));
    this.draw();
  }

  /**
   * Opens the way to a leaf, and selects it.
   * @param {number | undefined} leaf
   * @returns {FlowNode[]} that way
   */
  reveal(leaf = -1) {
    const ways = this.#step.flow.map(({ nodes }) => wayTo(nodes, leaf));
    const lane = ways.findIndex((way) => way.length > 0);
    if (lane >= 0) this.#open[lane] = ways[lane].slice(0, -1);
    this.#selected = ways[lane]?.at(-1);
    this.draw();
    return ways[lane] ?? [];
  }

  draw() {
    const [layout, byBlame] = [
      layOutFlow(this.#step, this.#open, this.#canvas.clientWidth),
      this.#colour.value === "blame",
    ];
    drawFlow(this.#canvas, this.#step, layout, { byBlame, selected: this.#selected });
    const boxes = layout.chains.flatMap((chain) => chain.boxes);
    const buttons = boxes.map((box) => this.#button(box));
    const [holder, tint] = [find("flow-nodes", HTMLElement), colour(byBlame ? "blame" : "compute")];
    const focused = [...holder.children].indexOf(document.activeElement ?? holder);
    holder.replaceChildren(...buttons);
    buttons[focused]?.focus({ preventScroll: true });
    const meaning = byBlame ? "time beyond its peers, or that they waited for it" : "time, against its neighbours";
    find("flow-legend", HTMLElement).replaceChildren(
      legendEntry(`linear-gradient(90deg, ${tint}10, ${tint}90)`, meaning),
      "Rounded nodes are communications. Click a node to open it, and to see it in the step above.",
    );
  }

  /** @param {Box} box */
  #button({ node, lane, depth, x, y, width }) {
    const isOpen = this.#open[lane][depth] === node;
    const made = button("", () => {
      const closes = node.children ? isOpen : node === this.#selected;
      this.#open[lane] = [...this.#open[lane].slice(0, depth), ...(node.children && !closes ? [node] : [])];
      this.#selected = closes ? undefined : node;
      made.focus({ preventScroll: true });
      this.draw();
      this.onSelect(this.#selected);
    });
    Object.assign(made.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${BOX_HEIGHT}px` });
    made.ariaLabel = title(node);
    made.ariaCurrent = String(node === this.#selected);
    if (node.children) made.ariaExpanded = String(isOpen);
    made.addEventListener("pointermove", (event) => showTooltip(this.#inWords(node), event.clientX, event.clientY));
    made.addEventListener("pointerleave", () => showTooltip([]));
    return made;
  }

  /** @param {FlowNode} node */
  #inWords(node) {
    const long = (/** @type {number} */ ticks) => time(ticks * this.#step.tick_ns);
    const lines = [title(node), `${long(node.time)}, ${percent(node.time / this.#step.end)} of the step`];
    if (node.excess > 0) lines.push(`${long(node.excess)} longer than in the median row`);
    if (node.children && node.calls > 0) lines.push(`${count(node.calls, "communication")}, whose waiting is left out`);
    if (blameOf(node) > 0 && node.kept > 0) lines.push(`the others waited ${long(node.kept)} for this rank`);
    return lines;
  }
}

/**
 * @param {FlowNode[]} nodes
 * @param {number} leaf
 * @returns {FlowNode[]}
 */
function wayTo(nodes, leaf) {
  const node = nodes.find(({ leaves }) => leaves.start <= leaf && leaf < leaves.end);
  return node ? [node, ...wayTo(node.children ?? [], leaf)] : [];
}

/**
 * Opens the first large node at each depth, until the model's repeated block is in sight.
 * @param {FlowNode[]} nodes
 * @returns {FlowNode[]}
 */
function towardsRepeats(nodes, depth = 0) {
  const parents = nodes.filter((node) => node.children);
  const largest = least(parents, (node) => -node.time)?.time ?? 0;
  const node = parents.find((it) => it.time >= largest / 3);
  return node?.children && !node.repeats && depth < 4 ? [node, ...towardsRepeats(node.children, depth + 1)] : [];
}
