// Unpacks the report, and ties its views together. They change only the address, and each follows what it says.

import { change, read, watch } from "marey/address.js";
import { Charts } from "marey/charts.js";
import { find, setEnabled, unpack, whenClicked } from "marey/dom.js";
import { FlameView } from "marey/flame.js";
import { FlowView } from "marey/flow-view.js";
import { endOf, least } from "marey/lanes.js";
import { MareyView, zoomAround } from "marey/marey-view.js";
import { stepInWords } from "marey/marey-words.js";
import { startPlotly, whenPointClicked } from "marey/plotting.js";
import { connectResourceCharts, drawResourceCharts } from "marey/resource-charts.js";
import { keysInTables, Selector } from "marey/selection.js";
import { connectSelectionBar, showSelection } from "marey/selection-bar.js";
import { TablesView } from "marey/tables.js";
import { followTheme } from "marey/theme.js";
import { writeWords } from "marey/verdict.js";

/** @import { Overview, Step } from "marey/types.js" */

/**
 * @param {number} number
 * @returns {Promise<Step>}
 */
const loadStep = (number) => unpack(`step-${number}`).json();

/**
 * The step in the address, and the nearest to it that the report holds.
 * @param {Overview} overview
 */
function stepInAddress({ first_step: first, drawn_steps: drawn }) {
  const written = Number.parseInt(read("step") ?? "", 10);
  const asked = Number.isSafeInteger(written) ? written : first;
  return { asked, held: least(drawn, (step) => Math.abs(step - asked)) ?? first };
}

class Page {
  #picker = find("step", HTMLSelectElement);

  /**
   * @param {Overview} overview
   * @param {Step} step
   */
  constructor(overview, step) {
    this.overview = overview;
    this.step = step;
    this.selector = new Selector(overview);
    followTheme(() => this.#redraw());
    writeWords(overview, (card) => this.#showCard(card));
    this.#addControls();
    this.charts = new Charts(overview);
    this.marey = new MareyView(step, this.selector.shorten);
    this.flow = new FlowView();
    this.tables = new TablesView(overview.tables, this.selector.shorten);
    connectSelectionBar(() => {
      this.marey.zoomToSelection();
      this.#turnToGraph();
    });
    watch(["step", "select"], () => this.#followAddress());
    this.#show();
    let width = document.body.clientWidth;
    new ResizeObserver(() => {
      if (width !== document.body.clientWidth) requestAnimationFrame(() => this.#redraw());
      width = document.body.clientWidth;
    }).observe(document.body);
  }

  /** What lies further down, or needs plotly, which holds the thread for a second or more. */
  async complete() {
    const { overview } = this;
    new FlameView(overview.flames, this.step.path.ranks[0]?.[0]);
    await drawResourceCharts(overview);
    await startPlotly();
    await Promise.all([this.charts.draw(), drawResourceCharts(overview)]);
    whenPointClicked("run-chart", (step) => change({ step }));
    connectResourceCharts();
  }

  #addControls() {
    const { drawn_steps: steps, analysis } = this.overview;
    this.#picker.append(...steps.map((step) => new Option(String(step))));
    const move = (/** @type {number} */ by) => change({ step: steps[this.#picker.selectedIndex + by] });
    this.#picker.addEventListener("change", () => move(0));
    whenClicked("previous", () => move(-1));
    whenClicked("next", () => move(1));
    const fixed = analysis.findings.slice(0, this.step.ghosts.length).map(({ ranks, cause }, at) => {
      const who = ranks.length === 1 ? `rank ${ranks[0]}` : `${ranks.length} ranks`;
      return new Option(`${who} without ${cause === "unknown" ? "its fault" : cause.replaceAll("_", " ")}`, String(at));
    });
    find("ghost", HTMLSelectElement).append(new Option("none"), ...fixed);
    find("ghost-label", HTMLElement).hidden = fixed.length === 0;
  }

  async #followAddress() {
    const { held } = stepInAddress(this.overview);
    this.#pick(held);
    if (held !== this.step.step) {
      const step = await loadStep(held);
      if (stepInAddress(this.overview).held !== held) return;
      this.step = step;
    }
    this.#show();
  }

  /** @param {number} step */
  #pick(step) {
    this.#picker.value = String(step);
    setEnabled("previous", this.#picker.selectedIndex > 0);
    setEnabled("next", this.#picker.selectedIndex < this.#picker.length - 1);
  }

  #show() {
    const { step, overview } = this;
    const { asked } = stepInAddress(overview);
    const error = overview.analysis.ranks.reduce((most, rank) => Math.max(most, rank.clock_error_ns ?? 0), 0);
    const instead = asked === step.step ? "" : `Step ${asked} is not in this report, and this is the nearest. `;
    find("step-note", HTMLElement).textContent = instead + stepInWords(step, error);
    this.#pick(step.step);
    const selection = this.selector.find(step, read("select"));
    this.marey.show(step, selection);
    this.flow.show(step, selection);
    this.tables.mark(keysInTables(step, selection));
    showSelection(step, selection);
    this.charts.mark(step.step);
  }

  /**
   * Opens the step that shows a card best, with its subject selected and zoomed to.
   * @param {number} position
   */
  async #showCard(position) {
    const { topic, finding } = this.overview.cards[position];
    const number = this.overview.card_steps[position];
    if (topic === "memory") return find("resources", HTMLElement).scrollIntoView();
    if (topic === "change") change({ step: number, select: null, zoom: null });
    else if (number !== null) {
      const step = number === this.step.step ? this.step : await loadStep(number);
      const select = `card-${position}`;
      const spots = this.selector.find(step, select)?.spots ?? [];
      const onHost = least(
        spots.filter(({ bar }) => !("band" in bar)),
        ({ bar }) => -bar.length,
      );
      const ghost = finding !== null && finding < step.ghosts.length ? finding : null;
      const colour = finding === null ? null : "delay";
      const stack = onHost ? step.rows[onHost.row].ranks[0] : null;
      const ghostEnds = ghost === null ? [] : [{ start: step.ghosts[ghost].end, length: 0 }];
      // A host that is ahead does the next step's work at the end of this one.
      const bars = spots.map(({ bar }) => bar);
      const own = bars.filter((bar) => "band" in bar || endOf(bar) < step.end);
      const zoom = zoomAround(step, [...(own.length > 0 ? own : bars), ...ghostEnds]);
      this.step = step;
      change({ step: number, select, zoom, stack, ghost, colour });
    }
    this.#turnToGraph();
  }

  #turnToGraph() {
    find("marey", HTMLElement).scrollIntoView();
    find("marey-canvas", HTMLElement).focus({ preventScroll: true });
  }

  #redraw() {
    this.marey.draw();
    this.flow.draw();
    this.charts.draw();
    drawResourceCharts(this.overview);
  }
}

try {
  /** @type {Overview} */
  const overview = await unpack("run").json();
  const page = new Page(overview, await loadStep(stepInAddress(overview).held));
  // Whoever follows a link to a zoom or a selection has come for that.
  if (read("zoom") || read("select")) find("marey", HTMLElement).scrollIntoView();
  document.body.dataset.state = "drawn";
  // The first view is painted before the rest is begun.
  for (let frame = 0; frame < 4; frame++) await new Promise(requestAnimationFrame);
  await page.complete();
  document.body.dataset.state = "complete";
} catch (error) {
  const failure = find("failure", HTMLElement);
  failure.hidden = false;
  failure.textContent = `This report cannot be shown (${error}). The file may be cut short, or the browser older than 2023.`;
  throw error;
}
