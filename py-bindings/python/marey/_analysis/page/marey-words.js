// What the Marey graph says in words: its legend, its note on the step, and its tooltips.

import { find, legendEntry, legendLine } from "marey/dom.js";
import { moment, percent, quantity, time } from "marey/format.js";
import { endOf, lanesOf, least, overlap, STACKS } from "marey/lanes.js";
import { GAP_LABELS, kindAfterWait } from "marey/marey-bands.js";
import { colour, inOrder, kindEntry, meaning, words } from "marey/theme.js";

/** @import { Bar, Idle, Spot } from "marey/lanes.js" */
/** @import { Cell, Step } from "marey/types.js" */

const MOST_NAMED_CALLS = 3;

/**
 * @param {Step} step
 * @param {{path: boolean, ghost: boolean}} shown
 */
export function writeLegend({ bands, rows }, shown) {
  const kinds = new Set([...bands, ...rows.flatMap((row) => row.host_bars)].map((it) => it.kind));
  kinds.delete("transfer");
  for (const cell of rows.flatMap((row) => row.cells).filter((cell) => bands[cell.band].kind === "transfer")) {
    kinds.add(kindAfterWait(cell));
    if (cell.wait) kinds.add("waiting");
    if ((cell.pending ?? 0) > (cell.wait ?? 0)) kinds.add("pending");
  }
  if (rows.some((row) => row.gaps.some(([, , cause]) => cause === "other_step"))) kinds.add("other_step");
  const entries = inOrder(kinds).map(kindEntry);
  if (shown.path) entries.push(legendLine("var(--ink)", "critical path"));
  if (shown.ghost) {
    const dashes = "repeating-linear-gradient(90deg, var(--ink) 0 4px, transparent 0 7px) center / 100% 2px no-repeat";
    entries.push(legendEntry(dashes, "ghost: the collectives and the step's end, replayed with the fix"));
  }
  if (rows.some((row) => row.ranks.length > 1)) {
    entries.push(legendEntry(`${colour("compute")}4d`, "around a row's median: its earliest to its latest rank"));
  }
  const hasOutliers = rows.some((row) => row.cells.some((cell) => cell.outlier));
  find("legend", HTMLElement).replaceChildren(...entries, hasOutliers ? "▾ twice as long as on its peers" : "");
}

/**
 * @param {Step} step
 * @param {number} clockError in nanoseconds
 */
export function stepInWords({ path, duration_ns: length, steady, has_operators, rows }, clockError) {
  const isLarge = (/** @type {number} */ ns) => ns >= length / 20;
  const asleep = isLarge(path.asleep_ns) ? ` (${time(path.asleep_ns)} of that in stalls)` : "";
  const kinds = path.kinds
    .filter(([, ns]) => isLarge(ns))
    .map(([kind, ns]) => `${percent(ns / length)} ${words(kind)}${kind === "host" ? asleep : ""}`);
  const ranks = path.ranks
    .slice(0, 3)
    .filter(([, ns]) => isLarge(ns))
    .map(([rank, ns]) => `${percent(ns / length)} on rank ${rank}`);
  const where = rows.length > 1 && ranks.length > 0 ? `; ${ranks.join(", ")}` : "";
  return [
    `This step takes ${time(length)}. Its critical path is ${kinds.join(", ")}${where}.`,
    !steady && "It is not a steady step, so the median leaves it out.",
    !has_operators && "It is a light step, which records no operators.",
    clockError > 0 && `Clocks are aligned to within ${time(clockError)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

/**
 * @param {Step} step
 * @param {Spot} spot
 * @param {(name: string) => string} shorten
 */
export function spotInWords(step, { row: at, lane, bar }, shorten) {
  const { rows, bands, texts, tick_ns } = step;
  const row = rows[at];
  const who = `${row.label}${row.ranks.length > 1 ? ", median" : ""}${row.host ? ` on ${row.host}` : ""}`;
  const from = moment(bar.start * tick_ns, Math.max(bar.length / 2, 1) * tick_ns, step.duration_ns);
  const when = `${time(bar.length * tick_ns)}, from ${from}`;
  if (lane === "python" || lane === "spans") return [texts[bar.name], `${who}: a call on the host`, when];
  if (lane === "host") return [words(bar.kind), `${who}: ${meaning(bar.kind)}`, when, ...mainCalls(step, at, bar)];
  if (lane === "gaps") {
    const [headline, ...reasons] = gapInWords(step, at, bar, shorten);
    return [headline, `${who}: ${when}`, ...reasons];
  }
  const { kind, label, module, usual, bytes } = bands[bar.band];
  const lines = [
    shorten(texts[label]) || words(kind),
    `${who}: ${lane === "calls" ? "collective" : words(kind)}`,
    when,
  ];
  if (lane === "calls") lines.push(...callInWords(bar, tick_ns));
  else if (rows.length > 1) lines.push(`${time(usual * tick_ns)} in the median row`);
  if (bar.envelope) lines.push(`longest on rank ${bar.envelope.longest_rank}: ${time(bar.envelope.longest * tick_ns)}`);
  if (bytes !== undefined) lines.push(quantity(bytes, "B"));
  if (module !== undefined) lines.push(`module ${texts[module]}`);
  if (texts[bar.name] && bar.name !== label) lines.push(shorten(texts[bar.name]));
  return lines;
}

/**
 * @param {Cell} cell
 * @param {number} tick in nanoseconds
 */
function callInWords({ length, pending, wait = 0, last, origin, has_other_origins: isMixed }, tick) {
  if (pending === undefined) return [meaning("unmatched")];
  const lines = [`waiting ${time(wait * tick)}, transfer ${time((length - pending) * tick)}; rank ${last} came last`];
  if (isMixed) lines.push("that rank ended the longest of these waits, and others ended the rest");
  if (origin !== undefined)
    lines.push(`rank ${last} was late for having waited itself, and that began with rank ${origin}`);
  if (pending > wait * 1.02 + 1) lines.push(`pending for ${time(pending * tick)}; ${meaning("pending")}`);
  return lines;
}

/**
 * @param {Step} step
 * @param {number} row
 * @param {Idle} gap
 * @param {(name: string) => string} shorten
 */
function gapInWords(step, row, gap, shorten) {
  const { work, calls, host } = lanesOf(step, row);
  const labelOf = (/** @type {Cell} */ cell) => shorten(step.texts[step.bands[cell.band].label]);
  if (gap.cause === "other_step") return [`The GPU is busy with another step`, meaning("other_step")];
  if (gap.cause === "unlisted") {
    const call = least(calls, (cell) => -overlap(cell, gap));
    if (call && overlap(call, gap) > 0) {
      return [`Nothing computes, and ${labelOf(call)} is under way`, ...callInWords(call, step.tick_ns)];
    }
    if (step.rows[row].ranks.length > 1)
      return ["The median rank is idle", "only a rank with a row of its own says why"];
    return ["A short gap between kernels", "the next one was queued already, or the gap is too short to be listed"];
  }
  const lines = [`The GPU is ${GAP_LABELS[gap.cause]}`];
  const following = [work, calls].flatMap((cells) => cells.find((cell) => cell.start >= endOf(gap)) ?? []);
  const next = least(following, (cell) => cell.start);
  if (gap.cause === "host") lines.push("its next work has not been launched yet");
  if (gap.cause === "queued") lines.push("its next work is launched, and waits for another stream, device or process");
  if (gap.cause === "unknown") lines.push("this step lacks the launches that would tell why");
  if (next) lines.push(`next: ${labelOf(next) || "a kernel"}`);
  if (gap.cause === "queued") return lines;

  /** @type {Map<string, number>} */
  const kinds = new Map();
  for (const bar of host) kinds.set(bar.kind, (kinds.get(bar.kind) ?? 0) + overlap(bar, gap));
  const main = least([...kinds], ([, length]) => -length);
  if (main && main[0] !== "host") lines.push(`the host's time meanwhile is mostly: ${words(main[0])}`);
  return [...lines, ...mainCalls(step, row, gap)];
}

/**
 * The innermost calls of the host's that take much of a stretch.
 * @param {Step} step
 * @param {number} row
 * @param {Bar} stretch
 */
function mainCalls(step, row, stretch) {
  const atLeast = step.rows[row].lacks_calls ? "at least " : "";
  for (const lane of STACKS) {
    /** @type {Map<number, {depth: number, length: number}>} */
    const totals = new Map();
    for (const call of lanesOf(step, row)[lane].filter((it) => overlap(it, stretch) > 0)) {
      const total = totals.get(call.name) ?? { depth: call.depth, length: 0 };
      // A function that calls itself counts once.
      if (call.depth <= total.depth) total.length += overlap(call, stretch);
      totals.set(call.name, total);
    }
    const large = [...totals].filter(([, { length }]) => length >= stretch.length / 4);
    const innermost = large.sort(([, a], [, b]) => b.depth - a.depth).slice(0, MOST_NAMED_CALLS);
    const inWords = innermost
      .reverse()
      .map(([name, { length }]) => `in ${step.texts[name]}: ${atLeast}${time(length * step.tick_ns)}`);
    if (inWords.length > 0) return inWords;
  }
  return [];
}
