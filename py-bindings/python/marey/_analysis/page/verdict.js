// The words of the page: the verdict, the strategy, and what was left out.

import { button, find, make } from "marey/dom.js";
import { count, heading, time } from "marey/format.js";

/** @import { Overview, WallTime } from "marey/types.js" */

const VERDICTS = { stragglers: "Straggler", healthy: "Healthy", inconclusive: "Inconclusive" };

/**
 * @param {Overview} overview
 * @param {(finding: number) => void} showFinding
 */
export function writeWords(overview, showFinding) {
  const { verdict, reason, changes, findings, bottlenecks, warnings, wall_time: wallTime } = overview.analysis;
  const [isSure, cards] = [verdict === "stragglers", find("verdict", HTMLElement)];
  find("size", HTMLElement).textContent = overview.size;
  for (const { text } of changes.slice(-3)) cards.append(card("Changed", text, []));
  if (!isSure) cards.append(card(VERDICTS[verdict], reason, overview.lateness));
  for (const [index, finding] of findings.entries()) {
    const lead = isSure ? (index === 0 ? VERDICTS[verdict] : "Also") : "Possibly";
    const evidence = finding.evidence.map((line) => line.text);
    const shown = card(lead, finding.text, evidence, finding.advice);
    shown.classList.toggle("late", isSure);
    shown.firstElementChild?.append(button("Show it", () => showFinding(index)));
    cards.append(shown);
  }
  for (const { text, advice } of bottlenecks.slice(0, 2)) cards.append(card("Bottleneck", text, [], advice));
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
  const leftOut = find("left-out", HTMLElement);
  leftOut.hidden = overview.left_out.length === 0;
  leftOut.lastElementChild?.append(...overview.left_out.map((line) => make("li", "", line)));
}

/** @param {WallTime} wallTime */
function lossCards(wallTime) {
  const { losses, start_up_ns: startUp, total_ns: total, compilation_ns: compilation } = wallTime;
  const parts = losses.map((loss) => `${loss.kind} ${time(loss.duration_ns)} (${Math.round(100 * loss.share)}%)`);
  const sentences = [];
  if (startUp > 0 && (compilation || parts.length > 0)) sentences.push(`start-up ${time(startUp)}`);
  if (parts.length > 0) sentences.push(`${parts.join(", ")}, of ${time(total - startUp)}`);
  return sentences.length > 0 ? [card("Not training", sentences.join("; then "), [])] : [];
}

/**
 * @param {string} lead
 * @param {string} text
 * @param {string[]} evidence
 * @param {string} [advice]
 */
function card(lead, text, evidence, advice) {
  const heading = make("h2", "", make("b", "", `${lead}: `), `${text}.`);
  const lines = evidence.map((line) => make("li", "", line));
  if (advice) lines.push(make("li", "", make("b", "", "Try: "), advice));
  return make("article", "finding", heading, make("ul", "", ...lines));
}
