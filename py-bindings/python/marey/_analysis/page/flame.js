// The flame graph of a host: each stack's time in the average step, outermost on top.

import { bind, change, read, watch } from "marey/address.js";
import { button, find, hoverText, keepingFocus, make } from "marey/dom.js";
import { count, percent, time } from "marey/format.js";
import { withoutFile, withoutLine } from "marey/names.js";
import { matcher } from "marey/search.js";
import { nameKey } from "marey/selection.js";

/** @import { Flame, FlameNode } from "marey/types.js" */

/** A caller whose one callee has this share of its time says nothing more. */
const NEARLY_ALL = 0.98;

export class FlameView {
  #picker = find("flame-of", HTMLSelectElement);
  #flames;

  /**
   * @param {Flame[]} flames
   * @param {number} rank the one to open on
   */
  constructor(flames, rank) {
    this.#flames = flames;
    find("flame", HTMLElement).hidden = flames.length === 0;
    if (flames.length === 0) return;
    for (const { rank, source } of flames) {
      const what = source === "spans" ? "modules and operators" : "Python's functions";
      this.#picker.append(new Option(`rank ${rank}: ${what}`, `${rank}-${source}`));
    }
    this.#picker.selectedIndex = Math.max(
      0,
      flames.findIndex((flame) => flame.rank === rank),
    );
    bind(this.#picker, "flame");
    watch(["flame", "root", "search", "select"], () => this.#draw());
    this.#draw();
  }

  get #flame() {
    return this.#flames[this.#picker.selectedIndex];
  }

  #draw() {
    const { nodes, step_ns: step, step_count: steps, source } = this.#flame;
    const whole = { name: "the step, from mark to mark", time_ns: step, children: withoutOuterCallers(nodes) };
    // The way to the node that fills the width. One that belongs to another flame graph leads nowhere.
    const [flame, ...way] = (read("root") ?? "").split(".");
    const box = find("flame-graph", HTMLElement);
    const drawn = this.#node(whole, [], flame === this.#picker.value ? way.map(Number) : []);
    keepingFocus(box, () => box.replaceChildren(drawn));
    const which = steps === 1 ? "One step" : `The average of ${count(steps, "steady step")}`;
    const sampled = source === "samples" ? " The times are estimates from samples." : "";
    find("flame-note", HTMLElement).textContent =
      `${which}, on the host.${sampled} A click selects a call and widens it.`;
  }

  /**
   * @param {FlameNode} node
   * @param {number[]} path the positions that lead to it
   * @param {number[]} widened the positions that lead on to the widened node
   * @returns {HTMLElement}
   */
  #node(node, path, widened) {
    const children = make("div", "callees");
    // Samples may add up to a little more than the step.
    const width = Math.max(
      node.time_ns,
      node.children.reduce((sum, child) => sum + child.time_ns, 0),
    );
    const isOnTheWay = node.children[widened[0]] !== undefined;
    for (const [at, child] of node.children.entries()) {
      if (isOnTheWay && at !== widened[0]) continue;
      const drawn = this.#node(child, [...path, at], isOnTheWay ? widened.slice(1) : []);
      drawn.style.width = isOnTheWay ? "100%" : `${(100 * child.time_ns) / width}%`;
      children.append(drawn);
    }
    return make("div", "call", this.#button(node, path), children);
  }

  /**
   * @param {FlameNode} node
   * @param {number[]} path
   */
  #button({ name, time_ns: spent }, path) {
    const { source, rank, step_ns: step } = this.#flame;
    const type = source === "spans" ? "operator" : "function";
    const key = nameKey(type, name);
    const root = [this.#picker.value, ...path].join(".");
    const chosen =
      path.length > 0 ? { select: key, stack: rank, root } : { select: null, stack: read("stack"), root: null };
    const made = button(`${source === "spans" ? name : withoutFile(name)} ${time(spent)}`, () => change(chosen));
    made.dataset.key = root;
    made.ariaCurrent = String([key, nameKey(type, withoutLine(name))].includes(read("select") ?? ""));
    made.classList.toggle("found", matcher(read("search") ?? "")?.(name) ?? false);
    hoverText(made, () => [name, `${time(spent)} a step, ${percent(spent / step)} of it`]);
    return made;
  }
}

/**
 * A script's start-up is many frames that all last the whole step. The innermost of them stays.
 * @param {FlameNode[]} nodes
 * @returns {FlameNode[]}
 */
function withoutOuterCallers(nodes) {
  const [only] = nodes;
  const passesOn = nodes.length === 1 && only.children[0]?.time_ns >= only.time_ns * NEARLY_ALL;
  return passesOn ? withoutOuterCallers(only.children) : nodes;
}
