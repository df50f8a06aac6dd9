// What is selected. The address has a key such as `kernel-1x3f`, and this finds what that is in one step.

import { title } from "marey/flow-draw.js";
import { findNode, identities, wayTo } from "marey/identities.js";
import { lanesOf, STACKS } from "marey/lanes.js";
import { digest, shortNames, withoutLine } from "marey/names.js";
import { words } from "marey/theme.js";

/** @import { Spot } from "marey/lanes.js" */
/** @import { Value } from "marey/analysis.js" */
/** @import { Cell, FlameNode, FlowNode, Overview, Step, Table } from "marey/types.js" */

/**
 * @typedef {object} Selection
 * @property {string} title
 * @property {Spot[]} spots all of it that the step has
 * @property {string} [name] in full, to be copied
 * @property {{lane: number, way: FlowNode[]}} [inFlow] the way to its node
 * @property {string} [whyNone] a likely reason, should it have no spots
 */

/**
 * @param {"kernel" | "operator" | "function" | "collective"} type
 * @param {string} name
 */
export const nameKey = (type, name) => `${type}-${digest(name)}`;

/**
 * Both ends of a message count as `send`.
 * @param {string} operation
 * @param {Value | undefined} bytes
 */
const collectiveName = (operation, bytes) =>
  `${operation === "recv" ? "send" : operation}${typeof bytes === "number" ? ` of ${bytes.toLocaleString("en")} bytes` : ""}`;

/**
 * What a row of a table is about.
 * @param {Table} table
 * @param {Value[]} row
 * @returns {Parameters<typeof nameKey>}
 */
export function subjectOfRow(table, row) {
  const value = (/** @type {string} */ key) => row[table.columns.findIndex((column) => column.key === key)];
  const name = String(value("name"));
  if (table.name === "kernels") return ["kernel", name];
  if (table.name === "collectives") return ["collective", collectiveName(name, value("bytes"))];
  if (table.name === "functions") return ["function", value("file") ? `${name} (${value("file")})` : name];
  return ["operator", name];
}

/**
 * What a click on a spot selects.
 * @param {Step} step
 * @param {Spot} spot
 */
export function keyOfSpot(step, { lane, bar }) {
  if (lane === "host") return `host-${bar.kind}`;
  if (lane === "gaps") return null;
  if (lane === "python" || lane === "spans") {
    return nameKey(lane === "python" ? "function" : "operator", step.texts[bar.name]);
  }
  return `op-${identities(step).bands[bar.band].id}`;
}

/**
 * The keys of the tables' rows that have a part in a selection.
 * @param {Step} step
 * @param {Selection | undefined} selection
 */
export function keysInTables({ texts, bands }, selection) {
  const [kernels, operators, functions, collectives] = [new Set(), new Set(), new Set(), new Set()];
  for (const { lane, bar } of selection?.spots ?? []) {
    if (lane === "python") functions.add(withoutLine(texts[bar.name]));
    if (lane === "spans") operators.add(texts[bar.name]);
    if (lane === "work") operators.add(texts[bands[bar.band].label]);
    if (lane === "calls") collectives.add(collectiveName(texts[bands[bar.band].label], bands[bar.band].bytes));
    if (lane === "work" || lane === "calls") kernels.add(texts[bar.name]);
  }
  return new Set([
    ...[...kernels].map((name) => nameKey("kernel", name)),
    ...[...operators].map((name) => nameKey("operator", name)),
    ...[...functions].map((name) => nameKey("function", name)),
    ...[...collectives].map((name) => nameKey("collective", name)),
  ]);
}

export class Selector {
  /** @type {Map<string, string>} The names of the whole run, by their digests. */
  #names = new Map();
  /** @type {Map<string, string>} By key. A step that lacks a selection cannot say what it is. */
  #lastTitles = new Map();
  #overview;
  #shortNames;

  /** @param {Overview} overview */
  constructor(overview) {
    this.#overview = overview;
    const kernels = overview.tables.find((table) => table.name === "kernels");
    this.#shortNames = shortNames(kernels?.rows.map((row) => String(row[0])) ?? []);
  }

  /** @param {string} name */
  shorten = (name) => this.#shortNames.get(name) ?? name;

  /**
   * @param {Step} step
   * @param {string | null} key
   * @returns {Selection | undefined}
   */
  find(step, key) {
    if (!key) return undefined;
    const [type, id = ""] = key.split("-");
    const found = this.#findByType(step, type, id);
    if (found) this.#lastTitles.set(key, found.title);
    return found ?? { title: this.#lastTitles.get(key) ?? "something in another step or report", spots: [] };
  }

  /**
   * @param {Step} step
   * @param {string} type
   * @param {string} id
   */
  #findByType(step, type, id) {
    if (type === "card") return evidence(step, Number(id));
    if (type === "op") return operation(step, id, this.shorten);
    if (type === "node") return flowNode(step, id);
    if (type === "host") return hostKind(step, id);
    const name = this.#nameOf(step, id);
    return name === undefined ? undefined : this.#named(step, type, name);
  }

  /**
   * @param {Step} step
   * @param {string} id
   */
  #nameOf(step, id) {
    if (this.#names.size === 0) {
      const { tables, flames } = this.#overview;
      const inTables = tables.flatMap((table) => table.rows.map((row) => subjectOfRow(table, row)[1]));
      const inFlames = flames.flatMap((flame) => flame.nodes.flatMap(namesIn));
      for (const name of new Set([...inTables, ...inFlames])) this.#names.set(digest(name), name);
    }
    return this.#names.get(id) ?? step.texts.find((text) => digest(text) === id);
  }

  /**
   * @param {Step} step
   * @param {string} type
   * @param {string} name
   * @returns {Selection | undefined}
   */
  #named(step, type, name) {
    const { texts, bands } = step;
    const label = (/** @type {Cell} */ cell) => texts[bands[cell.band].label];
    const named = { title: this.shorten(name), name };
    if (type === "kernel") return { ...named, spots: cellsWhere(step, (cell) => texts[cell.name] === name) };
    if (type === "collective") {
      const isIt = (/** @type {Cell} */ cell) =>
        bands[cell.band].kind === "transfer" && collectiveName(label(cell), bands[cell.band].bytes) === name;
      return { ...named, spots: cellsWhere(step, isIt) };
    }
    if (type === "function") {
      const spots = callsWhere(step, (text) => texts[text] === name || withoutLine(texts[text]) === name);
      return { ...named, spots, whyNone: "Stacks have only the longest calls, and only of ranks with their own rows." };
    }
    if (type !== "operator") return undefined;
    const inside = this.#overview.inner_operators.filter(({ inner }) => inner === name);
    const isIt = (/** @type {Cell} */ cell) =>
      label(cell) === name || inside.some(({ outer, work }) => outer === label(cell) && work === texts[cell.name]);
    const isOwn = (/** @type {Spot} */ { bar }) => "band" in bar && label(bar) === name;
    const cells = cellsWhere(step, isIt);
    const calls = callsWhere(step, (text) => texts[text] === name);
    // On a CPU an operator's call is its work.
    const spots = [...cells, ...calls.filter(({ row }) => cells.length === 0 || step.rows[row].host_bars.length > 0)];
    const isOnlyInside = cells.length > 0 && calls.length === 0 && cells.every((spot) => !isOwn(spot));
    const where = isOnlyInside ? ", within the operators that call it" : "";
    return { name, title: name + where, spots, whyNone: "An operator inside another shows only by its kernels." };
  }
}

/**
 * @param {FlameNode} node
 * @returns {string[]}
 */
const namesIn = (node) => [node.name, ...node.children.flatMap(namesIn)];

/**
 * @param {Step} step
 * @param {(cell: Cell) => boolean} isWanted
 * @returns {Spot[]}
 */
function cellsWhere(step, isWanted, rows = [...step.rows.keys()]) {
  const inLane = (/** @type {number} */ row, /** @type {"work" | "calls"} */ lane) =>
    lanesOf(step, row)
      [lane].filter(isWanted)
      .map((bar) => ({ row, lane, bar }));
  return rows.flatMap((row) => [...inLane(row, "work"), ...inLane(row, "calls")]);
}

/**
 * @param {Step} step
 * @param {(text: number) => boolean} isWanted
 * @returns {Spot[]}
 */
function callsWhere(step, isWanted, rows = [...step.rows.keys()]) {
  const wanted = new Set([...step.texts.keys()].filter(isWanted));
  const spots = [];
  for (const row of wanted.size > 0 ? rows : []) {
    for (const lane of STACKS) {
      for (const bar of lanesOf(step, row)[lane]) if (wanted.has(bar.name)) spots.push({ row, lane, bar });
    }
  }
  return spots;
}

/**
 * @param {Step} step
 * @param {string[]} kinds
 * @returns {Spot[]}
 */
function hostBarsOf(step, kinds, rows = [...step.rows.keys()]) {
  const inRow = (/** @type {number} */ row) => step.rows[row].host_bars.filter((bar) => kinds.includes(bar.kind));
  return rows.flatMap((row) => inRow(row).map((bar) => ({ row, lane: "host", bar })));
}

/**
 * @param {Step} step
 * @param {string} kind
 * @returns {Selection | undefined}
 */
function hostKind(step, kind) {
  const spots = hostBarsOf(step, [kind]);
  return spots.length > 0 ? { title: words(kind), spots } : undefined;
}

/**
 * @param {Step} step
 * @param {number} card
 * @returns {Selection | undefined}
 */
function evidence(step, card) {
  const highlight = step.evidence[card];
  if (!highlight) return undefined;
  const { rows, host_kinds: kinds, has_idle_gaps: hasGaps } = highlight;
  const [bands, frames] = [new Set(highlight.bands), new Set(highlight.frames)];
  /** @type {(row: number) => Spot[]} */
  const gapsIn = (row) =>
    lanesOf(step, row)
      .gaps.filter((bar) => hasGaps && bar.cause === "host")
      .map((bar) => ({ row, lane: "gaps", bar }));
  const spots = [
    ...cellsWhere(step, (cell) => bands.has(cell.band), rows),
    ...callsWhere(step, (text) => frames.has(text), rows),
    ...hostBarsOf(step, kinds, rows),
    ...rows.flatMap(gapsIn),
  ];
  return { title: highlight.words, spots };
}

/**
 * @param {Step} step
 * @param {string} id
 * @param {(name: string) => string} shorten
 * @returns {Selection | undefined}
 */
function operation(step, id, shorten) {
  const band = identities(step).bands.findIndex((identity) => identity.id === id);
  if (band < 0) return undefined;
  const { number, alike } = identities(step).bands[band];
  const { label, kind } = step.bands[band];
  const leaf = step.leaves.indexOf(band);
  const ways = step.flow.map(({ nodes }) => wayTo(nodes, leaf));
  const lane = ways.findIndex((way) => way.length > 0);
  const spots = cellsWhere(step, (cell) => cell.band === band);
  const around = (ways[lane] ?? []).slice(0, -1).filter((node) => !node.is_group);
  const which = alike.count > 1 ? ` (${number} of ${alike.count})` : "";
  const [first] = spots;
  return {
    title: [...around.map(title), (shorten(step.texts[label]) || words(kind)) + which].join(" › "),
    name: first && "band" in first.bar ? step.texts[first.bar.name] : undefined,
    inFlow: lane < 0 ? undefined : { lane, way: ways[lane] },
    spots,
  };
}

/**
 * @param {Step} step
 * @param {string} id
 * @returns {Selection | undefined}
 */
function flowNode(step, id) {
  const inFlow = findNode(step, id);
  const node = inFlow?.way.at(-1);
  if (!node) return undefined;
  const leaves = step.leaves.slice(node.leaves.start, node.leaves.end);
  const bands = new Set(leaves);
  const spots = cellsWhere(step, (cell) => bands.has(cell.band));
  for (const leaf of leaves) {
    if (typeof leaf === "number") continue;
    const row = step.rows.findIndex(({ ranks }) => ranks.includes(leaf.rank));
    spots.push({ row, lane: "host", bar: { kind: "host", start: leaf.start, length: leaf.length } });
  }
  return { title: title(node), inFlow, spots };
}
