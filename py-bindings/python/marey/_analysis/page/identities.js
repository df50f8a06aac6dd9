// Names for the operations and the flow's nodes that mean the same in every step, so that a selection outlives its step.

import { digest } from "marey/names.js";

/** @import { FlowNode, Step } from "marey/types.js" */

/** @typedef {{id: string, number: number, alike: {count: number}}} Identity */

/** @type {WeakMap<Step, {bands: Identity[], leaves: string[]}>} */
const known = new WeakMap();

/**
 * An operation goes by its kind, its name, its module, and how many like it come before it.
 * @param {Step} step
 */
export function identities(step) {
  const found = known.get(step);
  if (found) return found;
  /** @type {Map<string, {digest: string, count: number}>} */
  const groups = new Map();
  const identify = (/** @type {string} */ text) => {
    const alike = groups.get(text) ?? { digest: digest(text), count: 0 };
    groups.set(text, alike);
    alike.count++;
    return { id: `${alike.digest}.${alike.count}`, number: alike.count, alike };
  };
  const { texts } = step;
  const bands = step.bands.map(({ kind, label, module }) => identify(`${kind} ${texts[label]} ${texts[module ?? -1]}`));
  const leaves = step.leaves.map((leaf) => (typeof leaf === "number" ? bands[leaf] : identify(texts[leaf.name])).id);
  known.set(step, { bands, leaves });
  return { bands, leaves };
}

/**
 * @param {Step} step
 * @param {number} lane
 * @param {FlowNode} node
 */
export function nodeId(step, lane, node) {
  const { leaves } = identities(step);
  return [lane, digest(node.label), leaves[node.leaves.start], leaves[node.leaves.end - 1]].join("_");
}

/**
 * The way from the top of a lane down to the node that begins with the same operation and has the same label.
 * @param {Step} step
 * @param {string} id
 */
export function findNode(step, id) {
  const [laneText, label, first, last] = id.split("_");
  const lane = Number(laneText);
  const nodes = step.flow[lane]?.nodes ?? [];
  const { leaves } = identities(step);
  const way = wayTo(nodes, leaves.indexOf(first, nodes[0]?.leaves.start));
  const hasLabel = (/** @type {FlowNode} */ node) => digest(node.label) === label;
  const hasEnds = (/** @type {FlowNode} */ node) =>
    leaves[node.leaves.start] === first && leaves[node.leaves.end - 1] === last;
  const node = way.find((it) => hasLabel(it) && hasEnds(it)) ?? way.find(hasEnds) ?? way.find(hasLabel);
  return node && { lane, way: way.slice(0, way.indexOf(node) + 1) };
}

/**
 * @param {FlowNode[]} nodes
 * @param {number} leaf
 * @returns {FlowNode[]}
 */
export function wayTo(nodes, leaf) {
  const node = nodes.find(({ leaves }) => leaves.start <= leaf && leaf < leaves.end);
  return node ? [node, ...wayTo(node.children ?? [], leaf)] : [];
}
