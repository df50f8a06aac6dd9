// What the Marey graph says in words: its legend, its note on the step, and its tooltips.

import { find, legendEntry } from "marey/dom.js";
import { moment, percent, quantity, time } from "marey/format.js";
import { kindAfterWait } from "marey/marey-bands.js";
import { colour, inOrder, words } from "marey/theme.js";

/** @import { Spot } from "marey/marey-layout.js" */
/** @import { Step } from "marey/types.js" */

/**
 * @param {string} tone
 * @param {string} text
 */
const line = (tone, text) => legendEntry(`linear-gradient(${tone} 0 0) center / 100% 2px no-repeat`, text);

/**
 * @param {Step} step
 * @param {boolean} withResources
 */
export function writeLegend({ bands, rows }, withResources) {
  const kinds = new Set([...bands, ...rows.flatMap((row) => row.host_bars)].map((it) => it.kind));
  kinds.delete("transfer");
  for (const cell of rows.flatMap((row) => row.cells)) {
    if (bands[cell.band].kind === "transfer") kinds.add(kindAfterWait(cell));
  }
  if (kinds.has("transfer")) kinds.add("waiting");
  const entries = inOrder(kinds).map((kind) => legendEntry(colour(kind), words(kind)));
  entries.push(line("var(--ink)", "critical path"));
  if (rows.some((row) => row.ranks.length > 1)) {
    entries.push(legendEntry(`${colour("compute")}4d`, "around a row's median: its earliest to its latest rank"));
  }
  if (withResources && rows.some((row) => row.memory.length > 0)) entries.push(line(colour("memory"), "memory in use"));
  if (withResources && rows.some((row) => row.flops.length > 0)) entries.push(line(colour("compute"), "FLOP/s"));
  const hasOutliers = rows.some((row) => row.cells.some((cell) => cell.outlier));
  find("legend", HTMLElement).replaceChildren(...entries, hasOutliers ? "▾ twice as long as on its peers" : "");
}

/**
 * @param {Step} step
 * @param {number} clockError in nanoseconds
 */
export function stepInWords({ path, end, tick_ns, steady, has_operators, rows }, clockError) {
  const length = end * tick_ns;
  const large = (/** @type {[unknown, number]} */ share) => share[1] >= length / 20;
  const kinds = path.kinds.filter(large).map(([kind, ns]) => `${percent(ns / length)} ${words(kind)}`);
  const ranks = path.ranks
    .slice(0, 3)
    .filter(large)
    .map(([rank, ns]) => `${percent(ns / length)} on rank ${rank}`);
  const where = rows.length > 1 && ranks.length > 0 ? `; ${ranks.join(", ")}` : "";
  return [
    `It takes ${time(length)}. Its critical path is ${kinds.join(", ")}${where}.`,
    !steady && "It is not a steady step, so the verdict leaves it out.",
    !has_operators && "It is a light step, which records no operators.",
    clockError > 0 && `Clocks are aligned to within ${time(clockError)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

/**
 * @param {Step} step
 * @param {Spot} spot
 */
export function spotInWords({ rows, bands, texts, tick_ns }, { row: at, bar }) {
  const [row, name] = [rows[at], texts[bar.name]];
  const long = (/** @type {number} */ ticks) => time(ticks * tick_ns);
  const who = `${row.label}${row.ranks.length > 1 ? ", median" : ""}${row.host ? ` on ${row.host}` : ""}`;
  const when = `${long(bar.length)}, from ${moment(bar.start * tick_ns, Math.max(bar.length / 2, 1) * tick_ns)}`;
  if ("kind" in bar) return [name || words(bar.kind), `${who}: ${words(bar.kind)}`, when];
  const { kind, label, module, usual, bytes } = bands[bar.band];
  const lines = [texts[label] || words(kind), `${who}: ${kind === "transfer" ? "communication" : words(kind)}`, when];
  if (bar.wait !== undefined) {
    lines.push(`waiting ${long(bar.wait)}, transfer ${long(bar.length - bar.wait)}; rank ${bar.last} came last`);
  } else if (kind === "transfer") {
    lines.push("not matched with another rank's, so waiting cannot be told from transfer");
  } else if (rows.length > 1) {
    lines.push(`${long(usual)} in the median row`);
  }
  if (bar.envelope) lines.push(`longest on rank ${bar.envelope.longest_rank}: ${long(bar.envelope.longest)}`);
  if (bytes !== undefined) lines.push(quantity(bytes, "B"));
  if (module !== undefined) lines.push(`module ${texts[module]}`);
  if (name && name !== texts[label]) lines.push(name);
  return lines;
}
