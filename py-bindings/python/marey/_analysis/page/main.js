// Unpacks the report, and ties its views together.

import { Charts } from "marey/charts.js";
import { find, unpack } from "marey/dom.js";
import { title } from "marey/flow-draw.js";
import { FlowView } from "marey/flow-view.js";
import { least } from "marey/marey-layout.js";
import { MareyView } from "marey/marey-view.js";
import { stepInWords } from "marey/marey-words.js";
import { showTables } from "marey/tables.js";
import { followTheme } from "marey/theme.js";
import { writeWords } from "marey/verdict.js";

/** @import { FlowNode, Overview, Step } from "marey/types.js" */

/**
 * @param {number} number
 * @returns {Promise<Step>}
 */
const loadStep = (number) => unpack(`step-${number}`).json();

class Page {
  #picker = find("step", HTMLSelectElement);
  #ghost = find("ghost", HTMLSelectElement);

  /**
   * @param {Overview} overview
   * @param {Step} step
   */
  constructor(overview, step) {
    this.overview = overview;
    this.step = step;
    followTheme(() => this.#redraw());
    writeWords(overview, (finding) => this.#showFinding(finding));
    showTables(overview.tables);
    this.charts = new Charts(overview);
    this.#addControls();
    this.marey = new MareyView(step, (band) => this.#selectBand(band));
    this.flow = new FlowView(step, (node) => this.#selectNode(node));
    this.#describeStep(step.step);
    let width = document.body.clientWidth;
    new ResizeObserver(() => {
      if (width !== document.body.clientWidth) requestAnimationFrame(() => this.#redraw());
      width = document.body.clientWidth;
    }).observe(document.body);
  }

  /**
   * Opens this step, or the nearest that the report holds.
   * @param {number} asked
   */
  async pick(asked) {
    const number = least(this.overview.drawn_steps, (drawn) => Math.abs(drawn - asked)) ?? this.step.step;
    this.#picker.value = String(number);
    const step = await loadStep(number);
    if (this.#picker.value !== String(number)) return;
    this.step = step;
    this.marey.show(step);
    this.flow.show(step);
    this.#describeStep(asked);
  }

  #addControls() {
    const { drawn_steps: steps, analysis } = this.overview;
    this.#picker.append(...steps.map((step) => new Option(String(step))));
    const move = (/** @type {number} */ by) => this.pick(steps[this.#picker.selectedIndex + by]);
    this.#picker.addEventListener("change", () => move(0));
    find("previous", HTMLButtonElement).addEventListener("click", () => move(-1));
    find("next", HTMLButtonElement).addEventListener("click", () => move(1));
    const fixed = analysis.findings.slice(0, this.step.ghosts.length).map(({ ranks, cause }) => {
      const who = ranks.length === 1 ? `rank ${ranks[0]}` : `${ranks.length} ranks`;
      return new Option(`${who} without ${cause === "unknown" ? "its fault" : cause.replaceAll("_", " ")}`);
    });
    this.#ghost.append(new Option("none"), ...fixed);
    find("ghost-label", HTMLElement).hidden = fixed.length === 0;
  }

  /** @param {number} asked */
  #describeStep(asked) {
    const { step } = this.step;
    const error = this.overview.analysis.ranks.reduce((most, rank) => Math.max(most, rank.clock_error_ns ?? 0), 0);
    const instead = asked === step ? "" : `Step ${asked} was left out of this report, and this is the nearest. `;
    find("step-note", HTMLElement).textContent = instead + stepInWords(this.step, error);
    find("selection", HTMLElement).textContent = "";
    this.#picker.value = String(step);
    find("previous", HTMLButtonElement).disabled = this.#picker.selectedIndex === 0;
    find("next", HTMLButtonElement).disabled = this.#picker.selectedIndex === this.#picker.length - 1;
    this.charts.mark(step);
  }

  /** @param {number} finding */
  async #showFinding(finding) {
    this.#ghost.selectedIndex = finding < this.step.ghosts.length ? finding + 1 : 0;
    for (const id of ["flow-colour", "measure"]) find(id, HTMLSelectElement).value = "blame";
    await this.pick(this.overview.finding_steps[finding] ?? this.step.step);
    find("marey", HTMLElement).scrollIntoView({ block: "nearest" });
    find("marey-canvas", HTMLElement).focus({ preventScroll: true });
  }

  /** @param {number | undefined} band */
  #selectBand(band) {
    const chosen = band === undefined ? undefined : this.step.bands[band];
    const way = this.flow.reveal(chosen?.leaf).map(title).join(" › ");
    this.marey.select(chosen && ((other) => other === band));
    this.#saySelected(way || (chosen && `${this.step.texts[chosen.label]}, which the flow's rank does not run`));
  }

  /** @param {FlowNode | undefined} node */
  #selectNode(node) {
    const leafOf = (/** @type {number} */ band) => this.step.bands[band].leaf ?? -1;
    this.marey.select(node && ((band) => node.leaves.start <= leafOf(band) && leafOf(band) < node.leaves.end));
    this.#saySelected(node && title(node));
  }

  /** @param {string | undefined} what */
  #saySelected(what) {
    find("selection", HTMLElement).textContent = what ? `Selected: ${what}` : "";
  }

  #redraw() {
    this.marey.draw();
    this.flow.draw();
    this.charts.draw();
  }
}

try {
  /** @type {Overview} */
  const overview = await unpack("run").json();
  const page = new Page(overview, await loadStep(overview.first_step));
  document.body.dataset.state = "drawn";
  // plotly holds the thread for a second or more, so the rest is painted first.
  for (let frame = 0; frame < 4; frame++) await new Promise(requestAnimationFrame);
  await page.charts.start((step) => page.pick(step));
  document.body.dataset.state = "complete";
} catch (error) {
  const failure = find("failure", HTMLElement);
  failure.hidden = false;
  failure.textContent = `This report cannot be shown (${error}). The file may be cut short, or the browser older than 2023.`;
  throw error;
}
