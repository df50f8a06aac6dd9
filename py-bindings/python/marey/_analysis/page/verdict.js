// The words of the page: the verdict, the strategy, the glossary, and what was left out.

import { button, find, make } from "marey/dom.js";
import { count, heading, percent, time } from "marey/format.js";
import { ALL_KINDS, kindEntry, meaning } from "marey/theme.js";

/** @import { Card, WallTime } from "marey/analysis.js" */
/** @import { Overview } from "marey/types.js" */

/**
 * @param {Overview} overview
 * @param {(card: number) => void} showCard
 */
export function writeWords(overview, showCard) {
  const { warnings, wall_time: wallTime } = overview.analysis;
  const cards = find("verdict", HTMLElement);
  find("size", HTMLElement).textContent = overview.size;
  const hasMemoryCharts = Boolean(overview.memory?.over_step ?? overview.memory?.over_run);
  for (const [position, content] of overview.cards.entries()) {
    const shown = card(content);
    shown.classList.add(content.topic);
    const isFix = content.topic === "bottleneck" || content.finding !== null;
    if (content.topic === "memory" ? hasMemoryCharts : overview.card_steps[position] !== null) {
      shown.firstElementChild?.append(button("Show it", () => showCard(position)));
    } else if (isFix) {
      shown.lastElementChild?.append(make("li", "quiet", "None of the steps that this report draws shows it."));
    }
    cards.append(shown);
  }
  if (wallTime) cards.append(...lossCards(wallTime));
  if (warnings.length > 0) {
    const list = make("ul", "warnings", ...warnings.map((line) => make("li", "", `Warning: ${line}`)));
    list.tabIndex = 0;
    cards.append(list);
  }

  for (const { name, reason, groups, group_count: all } of overview.strategies) {
    const more = all > groups.length ? `; and ${count(all - groups.length, "more group")}` : "";
    const who = ` ${groups.join("; ")}${more} `;
    const line = make("li", "", make("b", "", heading(name)), who, make("span", "quiet", `(${reason})`));
    find("strategies", HTMLElement).append(line);
  }
  const terms = ALL_KINDS.flatMap((kind) => [make("dt", "", kindEntry(kind)), make("dd", "", meaning(kind))]);
  find("glossary", HTMLElement).append(...terms);
  const leftOut = find("left-out", HTMLElement);
  leftOut.hidden = overview.left_out.length === 0;
  leftOut.lastElementChild?.append(...overview.left_out.map((line) => make("li", "", line)));
}

/** @param {WallTime} wallTime */
function lossCards(wallTime) {
  const { losses, start_up_ns: startUp, total_ns: total, compilation_ns: compilation } = wallTime;
  const parts = losses.map((loss) => `${loss.kind} ${time(loss.duration_ns)} (${percent(loss.share)})`);
  const sentences = [];
  if (startUp > 0 && (compilation || parts.length > 0)) sentences.push(`start-up ${time(startUp)}`);
  if (parts.length > 0) sentences.push(`${parts.join(", ")}, of ${time(total - startUp)}`);
  if (sentences.length === 0) return [];
  return [
    card({
      lead: "Not training",
      text: sentences.join("; then "),
      places: [],
      evidence: [],
      advice: null,
      example: "",
    }),
  ];
}

/** @param {Omit<Card, "topic" | "finding">} content */
function card({ lead, text, places, evidence, advice, example }) {
  const heading = make("h2", "", make("b", "", `${lead}: `), `${text}.`);
  const lines = places.map((place) => make("li", "", make("b", "", "At: "), place));
  lines.push(...evidence.map((line) => make("li", "", line)));
  if (advice)
    lines.push(make("li", "", make("b", "", "Try: "), advice, ...(example ? [make("pre", "", example)] : [])));
  return make("article", "finding", heading, make("ul", "", ...lines));
}
